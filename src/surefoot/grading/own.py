"""A user's own grader, named as module:function."""

import importlib
import sys
from collections import UserDict
from hashlib import sha256
from pathlib import Path
from typing import Any

from surefoot.errors import SurefootError
from surefoot.records.runs import Problem
from surefoot.records.tables import plain_name


class _Columns(UserDict[str, Any]):
    """A row in which `Final Answer` and `final_answer` are one name."""

    def __getitem__(self, name: str) -> Any:
        return self.data[plain_name(name)]

    def __contains__(self, name: object) -> bool:
        return plain_name(str(name)) in self.data


class OwnGrader:
    def __init__(self, spelled: str) -> None:
        module, _, function = spelled.partition(":")
        if not (module and function):
            raise SurefootError(f"--grader takes module:function, not {spelled[:60]!r}.")
        sys.path.append(folder := str(Path.cwd()))
        try:
            loaded = importlib.import_module(module)
            self._function = getattr(loaded, function)
        except Exception as error:
            raise SurefootError(f"The grader {spelled} can't be loaded: {type(error).__name__}: {error}.") from error
        finally:
            sys.path.remove(folder)
        source = Path(loaded.__file__).read_bytes() if loaded.__file__ else b""
        self.name, self.digest = spelled, sha256(source).hexdigest()[:16]

    def accepts(self, answer: str, problem: Problem) -> bool:
        try:
            result = self._function(answer, _Columns(problem.row))
            if result is not None and result in (True, False):
                return bool(result)
            cause = f"it returned {result!r:.40}, not True or False"
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        raise SurefootError(f"The grader {self.name} failed on problem {problem.id}: {cause}.")
