"""What a driver is asked to generate for one choice."""

import random

from logparity_contract.backend import Job
from logparity_contract.clauses import Repair
from logparity_contract.entries import Json
from logparity_contract.profile import Profile
from logparity_contract.prompt import Prompt
from logparity_contract.requests import GenerationRequest
from logparity_contract.sampling import View
from logparity_proxy.planning.plan import WITNESSES, Plan
from logparity_proxy.repairs.bias import shifted_seed


def make_job(
    request: GenerationRequest, plan: Plan, profile: Profile, prompt: Prompt | None, place: int, number: int
) -> Job:
    """For choice `number` of the prompt at `place`. On the server's chat route there is no `prompt`."""
    fields = dict(plan.fields)
    if plan.own_stops:
        fields.pop("stop", None)
    if "rid" in fields:
        fields["rid"] = _own_request_id(fields["rid"], place, number)
    if "seed" in fields:  # as servers do for `n`; one seed for all would give equal choices
        fields["seed"] = shifted_seed(fields["seed"], number)
    elif plan.style is not None or (plan.own_stops and parses_cuts(profile, prompt)):
        fields["seed"] = random.getrandbits(31)  # so that the chat route can repeat it
    if prompt is not None:
        fields |= _length(fields, plan, profile, prompt)
    elif request.stream and request.stream_options is not None:
        fields["stream_options"] = request.stream_options.model_dump(exclude_none=True)
    values, of_prompt = plan.values, plan.prompt_values
    alternatives, view = None, View()
    if values is not None and values.view is not None:
        alternatives, view = values.alternatives, values.view
    elif values is not None and values.only_witness:
        alternatives, view = WITNESSES, profile.logprobs.views[0]
    return Job(
        fields=fields,
        stream=plan.streams,
        detail=plan.detail,
        alternatives=alternatives,
        takes_short_lists=values is not None and values.can_rescore,
        prompt_alternatives=of_prompt.alternatives if of_prompt else None,
        view=view,
    )


def parses_cuts(profile: Profile, prompt: Prompt | None) -> bool:
    return prompt is None and profile.routes.chat is not None and profile.routes.chat.parses_cuts


def _length(fields: Json, plan: Plan, profile: Profile, prompt: Prompt) -> Json:
    """A reply must fit the context, and where it is rescored the longest sequence that the server scores."""
    if "max_tokens" in fields:
        return {"max_tokens": min(fields["max_tokens"], profile.context_length - len(prompt.ids))}
    longest = profile.scoring and profile.scoring.longest
    if longest and plan.emulated is None and Repair.RESCORE in plan.repairs:
        return {"max_tokens": max(1, longest - len(prompt.ids))}
    return {}


def _own_request_id(given: object, place: int, number: int) -> str:
    """There may be one for each prompt, or one for all. A server refuses two calls with the same."""
    if isinstance(given, list) and place < len(given):
        given, place = given[place], 0
    return f"{given}_{place}_{number}" if place or number else str(given)
