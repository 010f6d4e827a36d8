"""Ways to call MLflow's client. Importing this does not import MLflow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


@contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise
