from tedsl.schedules.templates.choices import Choices


class Preferring(Choices):
    """Gives each knob the value for the last part of its name, and notes which of those it could."""

    def __init__(self, values):
        super().__init__(values)
        self.taken = set()

    def pick(self, name, options, default):
        key = name.rpartition(".")[2]
        if key not in self.values or self.values[key] not in (*options, default):
            return default
        self.taken.add(key)
        return self.values[key]
