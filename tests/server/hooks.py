"""Safety functions, as an operator would write them."""

from fewstep.server import Rejected

seen = {}


def check(settings, image):
    prompt = settings.prompt
    if prompt.startswith("forbidden prompt") or settings.negative_prompt == "forbidden prompt":
        raise Rejected("Not that prompt.")
    if image is None:
        return None
    seen[prompt] = seen.get(prompt, 0) + 1
    if prompt == "forbidden picture" or (prompt == "forbidden second preview" and seen[prompt] == 2):
        raise Rejected("Not that picture.")
    if prompt == "crash the check":
        raise KeyError(prompt)
    return True if prompt == "return a verdict" else None
