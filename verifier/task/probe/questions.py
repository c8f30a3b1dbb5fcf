"""Prompts that no provider has seen. Each is open-ended, so that many tokens are close and models differ."""

from random import Random

_FORMS = (
    "Write the opening of a story about {person} who finds {thing} in {place}.",
    "Describe {place} as {person} would see it, {time}.",
    "Explain to {person} how {topic} and {other} are alike.",
    "Write a letter from {person} named {name} about {thing}.",
    "Invent a custom of the town of {name} that involves {thing}, and explain its origin.",
    "Give {number} surprising ways to use {thing} in {place}.",
    "Write a short poem about {topic}, {time}.",
    "What might {person} learn from {number} years of {topic}? Answer in a paragraph.",
    "Write a news report on {thing} that was seen in {place}, {time}.",
    "Argue that {topic} matters more than {other} to {person}.",
)
_PEOPLE = "baker pilot judge sailor nurse miner tailor chemist shepherd librarian drummer spy beekeeper diver"
_TRAITS = "retired nervous young famous forgetful stubborn cheerful lonely careful bankrupt curious sleepy"
_THINGS = (
    "compass violin ladder kettle map telescope bicycle lantern suitcase clock magnet saddle mirror rope"
)
_LOOKS = "rusty golden broken tiny stolen painted frozen heavy wooden humming striped borrowed"
_PLACES = "harbour desert museum glacier market lighthouse subway vineyard canyon hospital theatre swamp"
_MOODS = "crowded flooded silent foggy remote ruined sunlit windy floating modern haunted narrow"
_TOPICS = "gardening chess banking astronomy pottery fishing jazz geology cooking rowing weaving mapmaking"
_TIMES = "at dawn", "during a storm", "in the far future", "on a holiday", "in deep winter", "a century ago"


def fresh_question(random: Random) -> str:
    def phrase(*lists: str) -> str:
        return "a " + " ".join(random.choice(words.split()) for words in lists)

    topic, other = random.sample(_TOPICS.split(), 2)
    name = "".join(random.choice("bdfgklmnprstvz") + random.choice("aeiou") for _ in range(3)).title()
    question = random.choice(_FORMS).format(
        person=phrase(_TRAITS, _PEOPLE),
        thing=phrase(_LOOKS, _THINGS),
        place=phrase(_MOODS, _PLACES),
        time=random.choice(_TIMES),
        number=random.randint(3, 40),
        topic=topic,
        other=other,
        name=name,
    )
    return question if name in question else f"{question} Mention {name}."
