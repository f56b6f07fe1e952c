"""Error messages for failed requests to the Hugging Face hub."""

from collections.abc import Iterator
from typing import Any

from interp_audit.formatting import summarize_error


def explain_hub_error(
    error: BaseException, repository: str, gated: bool, revision: str | None = None
) -> str:
    """Return a message with the cause of `error`, from a request for `repository`, and a remedy.

    Pass `gated=True` if the repository is known to be gated: a mirror's response may not say so.
    """
    from huggingface_hub import errors

    causes = list(_iterate_causes(error))

    def is_caused_by(*error_types: type[BaseException]) -> bool:
        return any(isinstance(cause, error_types) for cause in causes)

    access_hint = (
        f"It is gated: accept its terms at https://huggingface.co/{repository}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
    responses = (cause.response for cause in causes if isinstance(cause, errors.HfHubHTTPError))
    response = next(responses, None)
    status = None if response is None else response.status_code
    reason = _format_server_reason(response)
    if is_caused_by(errors.RevisionNotFoundError):
        return (
            f"{repository} has no revision {revision or 'main'!r}. "
            "Its page on huggingface.co lists the branches."
        )
    if status is not None and (status == 429 or status >= 500):
        return f"The hub is busy or down (HTTP {status}). Try {repository} again later."
    if is_caused_by(errors.GatedRepoError) or (gated and status is not None):
        return f"The hub refused {repository}. {reason}{access_hint}"
    if status in (401, 403, 404):
        return (
            f"The hub has no {repository} that you may read (HTTP {status}). {reason}"
            "Check the name; if it is private or gated, run `hf auth login`."
        )
    if is_caused_by(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        name = f"{repository}@{revision}" if revision else repository
        message = (
            f"The hub cannot be reached, and {name} is not in the local cache. "
            "Check the connection and HF_HUB_OFFLINE."
        )
        return f"{message} {access_hint}" if gated else message
    return f"Could not get {repository}: {summarize_error(error).rstrip('.')}."


def _format_server_reason(response: Any) -> str:
    """Quote `X-Error-Message`, with control characters escaped, or return "" if there is none."""
    message = None if response is None else response.headers.get("X-Error-Message")
    return f"Its reason: {message!r}. " if message else ""


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and every exception in its chain."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
