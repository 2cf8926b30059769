"""The clauses of docs/contract.md, and their repairs."""

from collections.abc import Mapping
from enum import StrEnum


class Clause(StrEnum):
    V1 = "V1"  # values are the model's own
    V2 = "V2"  # true alternatives at each position
    V3 = "V3"  # the picked token's true value
    V4 = "V4"  # finite and at most 0
    V5 = "V5"  # streamed equals unstreamed
    V6 = "V6"  # independent of other requests
    V7 = "V7"  # logprobs_mode
    V8 = "V8"  # entries travel with their text
    V9 = "V9"  # logprob_token_ids

    T1 = "T1"  # one entry, one token, its own bytes
    T2 = "T2"  # the spelling of a piece of a character
    T3 = "T3"  # return_token_ids
    T4 = "T4"  # special tokens in a prompt

    C1 = "C1"  # the shape of chat logprobs
    C2 = "C2"  # entries spell the content
    C3 = "C3"  # reasoning and tool calls
    C4 = "C4"  # several choices
    C5 = "C5"  # prompt_logprobs
    C6 = "C6"  # the prompt that messages become
    C7 = "C7"  # the message is what the entries spell
    C8 = "C8"  # field_probabilities

    L1 = "L1"  # the shape of completion logprobs
    L2 = "L2"  # an entry for every token
    L3 = "L3"  # echo
    L4 = "L4"  # forms of prompt
    L5 = "L5"  # text_offset

    R1 = "R1"  # a Responses request means its chat request
    R2 = "R2"  # the entries of a response
    R3 = "R3"  # its events
    R4 = "R4"  # stored state

    B1 = "B1"  # logit_bias takes effect
    B2 = "B2"  # text keys and dense lists in logit_bias
    B3 = "B3"  # tokenizer routes

    F1 = "F1"  # honoured or refused
    F2 = "F2"  # how a miss is refused or flagged
    F3 = "F3"  # the repairs header
    F4 = "F4"  # errors
    F5 = "F5"  # sampling fields
    F6 = "F6"  # one reply, one model
    F7 = "F7"  # a request for no values is the server's
    F8 = "F8"  # and so are a reply's other fields

    S1 = "S1"  # the request for choices
    S2 = "S2"  # where the prompt ends
    S3 = "S3"  # an option's logprob
    S4 = "S4"  # an option's tokens
    S5 = "S5"  # the options' probabilities
    S6 = "S6"  # SGLang's /v1/score
    S7 = "S7"  # the spellings of a terminator
    S8 = "S8"  # text without control tokens
    S9 = "S9"  # a thought before the options

    D1 = "D1"  # the routes for decisions
    D2 = "D2"  # a question's prompt
    D3 = "D3"  # its orders
    D4 = "D4"  # its answer
    D5 = "D5"  # calibration
    D6 = "D6"  # limits and errors

    J1 = "J1"  # the turns of a trajectory
    J2 = "J2"  # the model reads what it wrote
    J3 = "J3"  # segments
    J4 = "J4"  # retries and branches
    J5 = "J5"  # samples
    J6 = "J6"  # nothing is lost
    J7 = "J7"  # keys
    J8 = "J8"  # Anthropic's messages


class Repair(StrEnum):
    """As the repairs header names them (F3)."""

    REBUILD = "rebuild"
    RESCORE = "rescore"
    SCORE_PROMPT = "score-prompt"
    SCORE_OPTIONS = "score-options"
    SCORE_TOKENS = "score-tokens"
    TEMPER = "temper"
    FIND_RANKS = "find-ranks"
    FAN_OUT = "fan-out"
    REPLAY_STREAM = "replay-stream"
    REWRITE_BIAS = "rewrite-bias"
    EMULATE_BIAS = "emulate-bias"
    EMULATE_PENALTIES = "emulate-penalties"
    LOCAL_SCORER = "scorer=local"
    REMOTE_SCORER = "scorer=remote"


# The clause that each repair is chiefly for.
CLAUSE_OF_REPAIR: Mapping[Repair, Clause] = {
    Repair.REBUILD: Clause.T1,
    Repair.RESCORE: Clause.V1,
    Repair.SCORE_PROMPT: Clause.L3,
    Repair.SCORE_OPTIONS: Clause.S3,
    Repair.SCORE_TOKENS: Clause.V9,
    Repair.TEMPER: Clause.V7,
    Repair.FIND_RANKS: Clause.C5,
    Repair.FAN_OUT: Clause.C4,
    Repair.REPLAY_STREAM: Clause.V5,
    Repair.REWRITE_BIAS: Clause.B2,
    Repair.EMULATE_BIAS: Clause.B1,
    Repair.EMULATE_PENALTIES: Clause.F5,
    Repair.LOCAL_SCORER: Clause.F6,
    Repair.REMOTE_SCORER: Clause.F6,
}
