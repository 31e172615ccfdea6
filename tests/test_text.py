from tedsl.text import format_amount, format_seconds, printable


def test_quantities_have_three_digits_and_a_unit():
    assert [format_seconds(each) for each in (2.5, 0.01234, 5e-7)] == ["2.50 s", "12.3 ms", "500 ns"]
    assert [format_amount(each, "B") for each in (0, 999, 1.5e9)] == ["0 B", "999 B", "1.50 GB"]


def test_a_quantity_that_rounds_to_a_thousand_takes_the_next_unit():
    assert format_seconds(0.9999) == "1.00 s"
    assert format_seconds(9.999e-7, micro="u") == "1.00 us"
    assert format_amount(999_900, "B") == "1.00 MB"


def test_only_what_a_terminal_would_act_on_is_escaped():
    assert printable("é \x1b[2J\n") == r"é \x1b[2J\n"
