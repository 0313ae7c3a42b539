# TEMPORARY, until every file imports `Result`.
from typing import Any

from token_adapter.d2.modeling.result import Result

Annotations = Result


def annotations_of(output: Any) -> Result:
    return output if isinstance(output, Result) else Result.from_output(output)
