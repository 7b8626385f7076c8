"""A generated function-calling task for R2IF, with demonstrated reasoning and SMV annotations.

    Weather in Boston?  ->  I need get_weather: offered. city is City, ST. Boston becomes Boston, MA.
                            get_weather(city="Boston, MA")

Tools share their parameters, so an unseen tool is a new combination of known ones. To add a tool, add a row:
its parameters are the fields of its wordings.
"""

import random
import re
import zlib
from dataclasses import dataclass
from typing import Any

from ..example import Annotation, Dataset, Example, Json

PARALLEL = 0.12  # share of requests that need two calls
NO_TOOL = 0.12  # share that no offered tool fits
UNSEEN = 0.2  # share of the held-out split that uses unseen tools
SKIPPED = 0.5  # share of the constraints and conversions that the terse reasoning leaves unsaid


@dataclass
class Parameter:
    type: str
    description: str
    values: dict[str, Any]  # the user's words -> the argument
    split: bool = False  # some of the values never occur in training
    enum: list[str] | None = None
    default: Any = None  # makes it optional; the user names another value half of the time


def as_said(words: str) -> dict[str, str]:
    return {word: word for word in words.split()}


STATES = {
    "Boston": "MA", "Chicago": "IL", "Seattle": "WA", "Denver": "CO", "Miami": "FL", "Dallas": "TX",
    "Atlanta": "GA", "Phoenix": "AZ", "Detroit": "MI", "Houston": "TX", "Portland": "OR", "Nashville": "TN",
    "Orlando": "FL", "Baltimore": "MD", "Cleveland": "OH", "Oakland": "CA",
}  # fmt: skip
MONTHS = as_said("January February March April May June July August September October November December")
DATES = {
    f"{name} {day}, {year}": f"{year}-{month:02}-{day:02}"
    for year in (2027, 2028)
    for month, name in enumerate(MONTHS, start=1)
    for day in range(1, 29)
}
NUMBERS = {str(n): n for n in range(31, 100)}  # above every day and hour, so a held-out number is new everywhere
SIZES = {"tiny": "small", "little": "small", "big": "large", "huge": "large"}

PARAMETERS = {
    # Copied from the request
    "name": Parameter("string", "a first name", as_said("Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate")),
    "item": Parameter("string", "one word", as_said("rice tea coffee sugar flour salt cheese honey soap butter")),
    "genre": Parameter("string", "a music style", as_said("jazz rock pop blues folk soul opera disco metal punk")),
    "language": Parameter("string", "an English name", as_said("French German Spanish Italian Dutch Greek Polish")),
    "amount": Parameter("integer", "in dollars", NUMBERS, split=True),
    "number": Parameter("integer", "a whole number", NUMBERS, split=True),
    # Transformed
    "city": Parameter("string", "City, ST", {city: f"{city}, {state}" for city, state in STATES.items()}),
    "date": Parameter("string", "YYYY-MM-DD", DATES, split=True),
    "time": Parameter("string", "HH:MM", {f"{hour} pm": f"{hour + 12}:00" for hour in range(1, 10)}),
    "duration": Parameter("integer", "in minutes", {f"{hours} hours": 60 * hours for hours in range(2, 7)}),
    "weight": Parameter("integer", "in grams", {f"{kg} kg": 1000 * kg for kg in range(1, 10)}),
    "size": Parameter("string", "small or large", SIZES, enum=["small", "large"]),
    # Optional
    "people": Parameter("integer", "a head count", {str(n): n for n in range(2, 10)}, default=1),
    "unit": Parameter("string", "a temperature scale", as_said("Celsius Kelvin"), default="Fahrenheit"),
}

# name: (description, wordings). The part in [brackets] is said only when its optional parameter is.
SEEN_TOOLS = {
    "get_weather": ("Get the current weather", (
        "Weather in {city}[ in {unit}]?", "How warm is {city}[ in {unit}]?", "Check the {city} weather[ in {unit}].")),
    "book_flight": ("Book a plane ticket", (
        "Fly to {city} on {date}.", "Book a flight to {city} on {date}.", "On {date} I need a flight to {city}.")),
    "book_hotel": ("Book a hotel room", (
        "Book a hotel in {city}[ for {people}].", "Find a {city} hotel[ for {people}].",
        "Get a room in {city}[ for {people}].")),
    "book_table": ("Reserve a restaurant table", (
        "Book a table at {time}[ for {people}].", "Reserve dinner at {time}[ for {people}].",
        "Get a {time} table[ for {people}].")),
    "set_alarm": ("Set an alarm clock", (
        "Wake {name} at {time}.", "Set an alarm for {name} at {time}.", "Set a {time} alarm for {name}.")),
    "play_music": ("Play some music", (
        "Play {genre} for {duration}.", "Put on {duration} of {genre}.", "I want {genre} music for {duration}.")),
    "send_money": ("Send money to someone", (
        "Send {amount} dollars to {name}.", "Pay {name} {amount} dollars.", "Transfer {amount} dollars to {name}.")),
    "buy_food": ("Buy groceries by weight", (
        "Buy {weight} of {item}.", "I need {weight} of {item}.", "Shop for {item}, {weight}.")),
    "translate": ("Translate a single word", (
        "Translate {item} into {language}.", "What is {item} in {language}?", "Give the {language} word for {item}.")),
    "order_pizza": ("Order a pizza delivery", (
        "Order a {size} pizza for {name}.", "Get {name} a {size} pizza.", "Bring a {size} pizza to {name}.")),
    "add_meeting": ("Put a meeting in the calendar", (
        "Meet {name} at {time} for {duration}.", "Plan a {time} meeting with {name} for {duration}.",
        "Block {duration} at {time} to meet {name}.")),
    "ship_parcel": ("Ship a parcel by post", (
        "Ship {weight} to {city}.", "Post a {weight} parcel to {city}.", "Mail to {city} a parcel of {weight}.")),
    "track_bus": ("Find where a bus is", (
        "Where is bus {number}?", "Track bus {number}.", "Is the {number} bus near?")),
    "get_news": ("Get one day's news", (
        "Show the news of {date}.", "What happened on {date}?", "Read the headlines from {date}.")),
    "call_phone": ("Phone one of the contacts", (
        "Call {name}.", "Phone {name} now.", "Get {name} on the phone.")),
    "rent_car": ("Rent a car in a city", (
        "Rent a {size} car in {city}.", "Hire a {size} car in {city}.", "In {city} I need a {size} car.")),
}  # fmt: skip
UNSEEN_TOOLS = {
    "book_train": ("Book a train ticket", (
        "Book a train to {city}[ for {people}].", "Get a train to {city}[ for {people}].",
        "Find a {city} train[ for {people}].")),
    "add_birthday": ("Save a friend's birthday", (
        "Save {date} as the birthday of {name}.", "The birthday of {name} is {date}.",
        "Add a birthday for {name} on {date}.")),
    "clean_room": ("Have a room cleaned", (
        "Clean room {number} at {time}.", "At {time} clean room {number}.", "Have room {number} cleaned at {time}.")),
    "start_lesson": ("Start a language lesson", (
        "Teach me {language} for {duration}.", "Start {duration} of {language} lessons.",
        "Start a {language} lesson for {duration}.")),
    "set_price": ("Set the price of an item", (
        "Price {item} at {amount} dollars.", "Set the {item} price to {amount} dollars.",
        "Charge {amount} dollars for {item}.")),
}  # fmt: skip
TOOLS = SEEN_TOOLS | UNSEEN_TOOLS
SIGNATURES = {tool: re.findall(r"\{(\w+)\}", wordings[0]) for tool, (_, wordings) in TOOLS.items()}


def schema(tool: str) -> Json:
    properties: Json = {}
    for name in SIGNATURES[tool]:
        parameter = PARAMETERS[name]
        properties[name] = {"type": parameter.type, "description": parameter.description}
        if parameter.enum:
            properties[name] |= {"enum": list(parameter.enum)}
        if parameter.default is not None:
            properties[name] |= {"default": parameter.default}
    required = [name for name in properties if PARAMETERS[name].default is None]
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"name": tool, "description": TOOLS[tool][0], "parameters": parameters}


def belongs(said: dict[str, str], held_out: bool) -> bool:
    """Whether a call may occur in this split. No call may occur in both.

    A checksum holds out a fifth of the numbers and dates. A call with neither is held out when its values' positions
    sum to 4 modulo 5, so each value is still taught, in other combinations.
    """
    if split := [words for name, words in said.items() if PARAMETERS[name].split]:
        return all((zlib.crc32(words.encode()) % 5 == 0) == held_out for words in split)
    total = 0
    for name, words in said.items():
        values = PARAMETERS[name].values
        total += list(values.values()).index(values[words])
    return (total % 5 == 4) == held_out


def draw_words(rng: random.Random, tool: str, held_out: bool) -> dict[str, str]:
    """What the user says for each parameter."""
    names = [name for name in SIGNATURES[tool] if PARAMETERS[name].default is None or rng.random() < 0.5]
    for _ in range(1000):
        said = {name: rng.choice(list(PARAMETERS[name].values)) for name in names}
        if tool in UNSEEN_TOOLS or belongs(said, held_out):
            return said
    raise ValueError(f"{tool} has too few values to split between training and held-out")


def word_request(rng: random.Random, tool: str, said: dict[str, str]) -> str:
    says_optional = len(said) == len(SIGNATURES[tool])
    return re.sub(r"\[(.*)\]", r"\1" if says_optional else "", rng.choice(TOOLS[tool][1])).format(**said)


def demonstrate(index: int, tool: str, said: dict[str, str]) -> tuple[Json, list[str], list[Annotation]]:
    """The gold call, sentences that explain its parameters, and annotations that say the same in other words."""
    arguments, sentences, annotations = {}, [], []
    for name, words in said.items():
        parameter = PARAMETERS[name]
        value = arguments[name] = parameter.values[words]
        annotation = Annotation(index, name, specification=f"The {name} must be {parameter.description}.")
        sentences.append(f"{name} is {parameter.description}.")
        if str(value) != words:
            annotation.modification = f"{words} is written as {value}."
            sentences.append(f"{words} becomes {value}.")
        annotations.append(annotation)
    return {"name": tool, "arguments": arguments}, sentences, annotations


def draw_example(rng: random.Random, id: str, held_out: bool, terse: bool) -> Example:
    unseen = held_out and rng.random() < UNSEEN
    absent, *offered = rng.sample(list(UNSEEN_TOOLS if unseen else SEEN_TOOLS), 1 + rng.choice((2, 3)))
    wanted = rng.choices([[absent], offered[:2], offered[:1]], [NO_TOOL, PARALLEL, 1 - NO_TOOL - PARALLEL])[0]
    rng.shuffle(offered)

    requests, calls, full, short, annotations = [], [], [], [], []
    skips = random.Random(id)  # its own stream, so that SKIPPED changes no request
    for index, tool in enumerate(wanted):
        said = draw_words(rng, tool, held_out)
        requests.append(word_request(rng, tool, said))
        if tool in offered:
            call, sentences, notes = demonstrate(index, tool, said)
            calls.append(call)
            full += [f"I need {tool}: offered.", *sentences]
            short += [f"I need {tool}.", *(sentence for sentence in sentences if skips.random() >= SKIPPED)]
            annotations += notes
        else:
            full.append(f"I need {tool}: not offered.")
            short.append("I need another tool.")
    return Example(
        id,
        [{"role": "user", "content": " Also: ".join(requests)}],
        category="unseen_tools" if unseen else "seen_tools",
        tools=[schema(tool) for tool in offered],
        calls=calls,
        reasoning=" ".join(short if terse else full),
        annotations=annotations,
    )


def generate(seed: int = 0, train: int = 8000, held_out: int = 1000, terse: bool = False) -> Dataset:
    """`terse` changes only the reasoning. Each split has its own random stream, so its size changes no other."""
    train_rng, held_out_rng = random.Random(f"train {seed}"), random.Random(f"held-out {seed}")
    return Dataset(
        [draw_example(train_rng, f"train-{i}", held_out=False, terse=terse) for i in range(train)],
        [draw_example(held_out_rng, f"held-out-{i}", held_out=True, terse=terse) for i in range(held_out)],
    )
