"""How one request is steered: by the flags, then the controls, its own wish, and last the guard."""

from typing import NamedTuple

from surefoot.presets import Steering
from surefoot.serve.models import Models
from surefoot.serve.observe.request_record import RequestRecord
from surefoot.serve.state.rules import Overrides, Subject


class Choice(NamedTuple):
    steering: Steering
    operators: Steering | None
    """What a request for the model gets if nothing is asked for or set for its client."""
    rules: Overrides

    def guarded(self, record: RequestRecord) -> Steering | None:
        """Once the record has its kind of task. None if the guard has stopped steering that."""
        steering, operators, guard = self.steering, self.operators, self.rules.guard(record.model, record.kind)
        # What a client chose for itself says nothing of the operator's setting, so it can't move everyone's guard.
        if operators and (steering.preset, steering.max_loss) == (operators.preset, operators.max_loss):
            record.operators, record.epoch = operators, guard.epoch
        if guard.max_loss and not steering.preset.calibrated:  # which a lower max_loss would not hold back
            return guard.applied(operators) if operators and operators.preset.calibrated else None
        return guard.applied(steering)


def choose(
    models: Models, rules: Overrides, names: list[str], record: RequestRecord, wish: str | None
) -> Choice | None:
    """For the record's model, which goes by `names`, and its client. None if steering is off."""
    if models.is_kept_off(names) and Subject("model", record.model) not in rules.controls:
        return None
    if (steering := models.steering(names, wish, rules.control(record.model, record.client))) is None:
        return None
    return Choice(steering, models.steering(names, None, rules.control(record.model)), rules)
