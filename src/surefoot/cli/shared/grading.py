"""The options that say how answers are graded."""

import click

from surefoot.cli.shared.options import together
from surefoot.grading.own import OwnGrader
from surefoot.records.problems import TASKS

run_code = click.option("--run-code", is_flag=True, help="Run the model's code against its tests. This is no sandbox.")
task = click.option("--task", type=click.Choice(TASKS), help="The kind of problem. By default the columns tell.")
options = together(
    task,
    click.option(
        "--grader",
        metavar="MODULE:FUNCTION",
        callback=lambda _, __, spelled: OwnGrader(spelled) if spelled else None,
        help="Your own grader, which is given the answer and the row, and returns True or False.",
    ),
    run_code,
)
