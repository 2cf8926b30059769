"""The part of a plan that says where values come from: the generating pass, or further calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from logparity_contract.clauses import Clause, Repair
from logparity_contract.errors import Unsupported
from logparity_contract.profile import ChatRoute, Profile
from logparity_contract.requests import GenerationRequest
from logparity_contract.sampling import SHOWN_IN_MODE, Mode, SamplingSetting, View
from logparity_proxy.config import Policy
from logparity_proxy.planning import refusals
from logparity_proxy.planning.plan import WITNESSES, Distortion, GeneratedValues, PromptValues, Refinement

# Below this, servers raise the temperature or go greedy, and do not say so.
_LOWEST_SHOWN_TEMPERATURE = 0.01
_ANY_TEMPERATURE = (0.0, 2.0)


@dataclass(frozen=True, slots=True)
class ValuePlanner:
    """Adds to the plan's `repairs` and `misses`."""

    request: GenerationRequest
    profile: Profile
    chat_route: ChatRoute | None
    repairs: list[Repair]
    misses: list[Unsupported]

    def for_generated(self, mode: Mode, active: SamplingSetting, fields: Mapping[str, Any]) -> GeneratedValues:
        temperature = fields.get("temperature")
        chosen = tuple(dict.fromkeys(self.request.logprob_token_ids))
        count = 0 if chosen else self._capped(self.request.alternatives or 0)
        if self.request.max_tokens == 0:
            return GeneratedValues(alternatives=count)
        wanted = SHOWN_IN_MODE[mode]
        if not active & wanted:
            return self._raw(active, fields, Refinement(alternatives=count, chosen=chosen))

        self._check_temperature(temperature)
        if not chosen and (view := self._view_for(active, wanted)):
            return GeneratedValues(alternatives=count, view=view)
        is_only_tempered = active & wanted == SamplingSetting.TEMPERATURE
        if is_only_tempered and temperature is not None and self.profile.can_temper and self._can_score:
            return self._raw(active, fields, Refinement(alternatives=count, chosen=chosen, temperature=temperature))
        if chosen:
            problem = f"The backend cannot give {mode} values for chosen tokens"
            raise Unsupported(Clause.V9, problem, "Set logprobs_mode to raw", param="logprob_token_ids")
        return self._nearest(count, mode, active, temperature)

    def _raw(self, active: SamplingSetting, fields: Mapping[str, Any], wanted: Refinement) -> GeneratedValues:
        view, can_rescore = self._view_for(active, SamplingSetting.NONE), self._can_score
        if wanted.chosen and not can_rescore:
            raise refusals.cannot_score(Clause.V9, "logprob_token_ids", self.profile, self.request.has_media)
        if view is None and not can_rescore:
            return self._nearest(wanted.alternatives, "raw", active, None)
        if view is None:
            self.repairs.append(Repair.RESCORE)
        count, distortion = wanted.alternatives, Distortion() if view else self._distortion(active, fields)
        if not wanted.chosen and wanted.temperature is None:
            return GeneratedValues(
                alternatives=count, fewest=count, view=view, can_rescore=can_rescore, distortion=distortion
            )

        if wanted.chosen:
            self.repairs.append(Repair.SCORE_TOKENS)
        if wanted.temperature:
            self.repairs.append(Repair.TEMPER)
        return GeneratedValues(
            alternatives=max(count, self.profile.logprobs.usual_alternatives),  # often these spare every call
            fewest=max(count, 1) if wanted.temperature else count,
            view=view,
            can_rescore=True,
            refinement=wanted,
            distortion=distortion,
        )

    def _distortion(self, active: SamplingSetting, fields: Mapping[str, Any]) -> Distortion | None:
        is_emulated = Repair.EMULATE_BIAS in self.repairs or Repair.EMULATE_PENALTIES in self.repairs
        if is_emulated or not self._views or self.profile.logprobs.max_alternatives < WITNESSES:
            return None
        shown = self._views[0].mismatch(active, SamplingSetting.NONE)
        if SamplingSetting.OTHER in shown:
            return None
        # Servers go greedy, and show raw values, in cases of their own.
        stretch = (1.0, fields["temperature"]) if "temperature" in fields else _ANY_TEMPERATURE
        return Distortion(
            stretch=stretch if SamplingSetting.TEMPERATURE in shown else (1.0, 1.0),
            masks=SamplingSetting.GRAMMAR in shown,
            penalises=SamplingSetting.PENALTIES in shown,
            biased=frozenset(map(int, fields.get("logit_bias", ()))),
        )

    @property
    def _views(self) -> tuple[View, ...]:
        return self.profile.logprobs.views if self.chat_route is None or self.chat_route.gives_values else ()

    @property
    def _can_score(self) -> bool:
        scoring = self.profile.scoring
        return scoring is not None and scoring.exact and not self._is_blind

    @property
    def _is_blind(self) -> bool:
        return refusals.is_blind(self.request, self.profile)

    def _view_for(self, active: SamplingSetting, wanted: SamplingSetting) -> View | None:
        return next((view for view in self._views if not view.mismatch(active, wanted)), None)

    def _check_temperature(self, temperature: float | None) -> None:
        is_tiny = temperature is not None and 0 < temperature < _LOWEST_SHOWN_TEMPERATURE
        if is_tiny and self.profile.logprobs.clamps_temperature is not False:
            problem = f"The backend's values are not exact at a temperature below {_LOWEST_SHOWN_TEMPERATURE}"
            self.misses.append(Unsupported(Clause.V7, problem, "Raise it, or set it to 0", param="temperature"))

    def _nearest(self, count: int, mode: Mode, active: SamplingSetting, temperature: float | None) -> GeneratedValues:
        """The right values cannot be had. Any that the server gives are a miss; none at all is a refusal."""
        views = self._views
        distorted = views[0].mismatch(active, SHOWN_IN_MODE[mode]) if views else SamplingSetting.NONE
        if SamplingSetting.BIAS in distorted and Repair.EMULATE_PENALTIES in self.repairs:  # they go in as a bias
            distorted |= SamplingSetting.PENALTIES
            if not self.request.logit_bias:
                distorted &= ~SamplingSetting.BIAS
        if mode == "raw":
            miss = refusals.no_raw_values(distorted, self.request, self.profile)
        else:
            miss = refusals.no_values_in(mode, distorted, temperature, self.request, self.profile)
        if not views:
            raise miss
        self.misses.append(miss)
        return GeneratedValues(alternatives=count, view=views[0])

    def for_prompt(self, policy: Policy, *, is_piecemeal: bool) -> PromptValues | None:
        request, scoring = self.request, self.profile.scoring
        if request.prompt_alternatives is None:
            return None
        count = self._capped(request.prompt_alternatives)
        clause, param = refusals.prompt_clause(request)
        in_one_pass = (
            scoring is not None
            and scoring.while_generating
            and (self.chat_route is None or self.chat_route.scores_prompt)
            and request.max_tokens != 0
            and not (request.stream or is_piecemeal)
            and (request.n == 1 or self._is_blind)
        )
        if scoring is None or (self._is_blind and not in_one_pass):
            raise refusals.cannot_score(clause, param, self.profile, request.has_media)
        if not scoring.exact:
            self.misses.append(refusals.inexact_scorer(clause, param))
        if not in_one_pass:
            self.repairs.append(Repair.SCORE_PROMPT)

        ranked = request.prompt_logprobs is not None and policy.finds_ranks and not self._is_blind
        if ranked and scoring.finds_ranks:
            self.repairs.append(Repair.FIND_RANKS)
            count = max(count, self.profile.logprobs.usual_alternatives)  # most tokens are among these
        return PromptValues(alternatives=count, apart=not in_one_pass, ranked=ranked)

    def _capped(self, count: int) -> int:
        most = self.profile.logprobs.max_alternatives
        if count > most:
            self.misses.append(refusals.too_many_alternatives(count, self.request, self.profile))
        return min(count, most)
