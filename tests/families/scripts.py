"""What the families' models learn to say. Replies are short, since each is cut at every position."""

from dataclasses import dataclass, field

FRANCE, OCTOPUS, SNOW = "What is the capital of France?", "Show me an octopus.", "Is snow cold?"
LETTER, AS_JSON = "Name the first letter.", "Give me JSON."
WEATHER, FORECAST, COMPARE = "What is the weather in Paris?", "Check the forecast for Tokyo.", "Compare Oslo with Rome."

ANSWERS = {  # the first answer is the likeliest
    "Hello": ["Hi.", "Hello! How can I help?"],
    FRANCE: ["The capital of France is Paris.", "Paris."],
    SNOW: ["Yes", "No"],
    OCTOPUS: ["A 🐙 from 東京.", "🐙 is one."],
    LETTER: ["a", "s"],  # a header such as "assistant" has these too
    AS_JSON: ['{"city": "Paris"}', '{"city": "Rome"}'],  # begins as a call without delimiters does
}
CALLS = {  # the words before the calls, and their arguments
    WEATHER: ("", [{"city": "Paris"}]),
    FORECAST: ("Let me look.", [{"city": "東京", "days": 2}]),
    COMPARE: ("", [{"city": "Oslo"}, {"city": "Rome"}]),
}
THOUGHTS = {FRANCE: "Okay, the user asks a simple thing.", OCTOPUS: "Hm 🦑."}
USUAL_THOUGHTS = ["Easy.", "I know this."]
BEFORE_A_CALL = "Use the tool."
WITHOUT_TOOLS, RESULT, AFTER_A_RESULT = "I cannot see the sky.", "sunny", "It is sunny there."
SYSTEM = "Be brief."

NAME = "get_weather"
_FIELDS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "Weather now", "parameters": _FIELDS}}]


@dataclass
class Turn:
    """One reply, before a family spells it. `calls` holds each call's arguments."""

    thought: str
    text: str
    calls: list = field(default_factory=list)


def call_and_result(arguments):
    call = {"id": "call12345", "type": "function", "function": {"name": NAME, "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": RESULT, "tool_call_id": call["id"]},
    ]
