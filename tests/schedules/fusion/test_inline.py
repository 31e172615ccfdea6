import tedsl as te
from tedsl import ops
from tedsl.schedules.fusion.inline import inline_cheap_stages


def test_a_gather_of_single_elements_is_stored_for_several_readers_and_one_of_rows_is_not():
    x, order = te.placeholder((64, 64)), te.placeholder((64, 64), "int64")

    def is_stored(gathered, *others):
        s = te.create_schedule(outputs := [ops.sum(gathered, 1), *others])
        inline_cheap_stages(tuple(s.stages), lambda stage: False)
        return "gathered = allocate(" in str(te.lower(s, [x, order, *outputs]))

    elements = te.compute(x.shape, lambda i, j: x[i, order[i, j]], "gathered")
    rows = te.compute(x.shape, lambda i, j: x[order[i, 0], j], "gathered")
    assert is_stored(elements, ops.max(elements, 0))
    assert not is_stored(elements)
    assert not is_stored(rows, ops.max(rows, 0))
