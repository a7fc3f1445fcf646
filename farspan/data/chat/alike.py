"""Groups of words that are close in meaning, which a model finds much harder to tell apart than random ones."""

_ADJECTIVES = """
old new young ancient modern early late former recent aged
big small large little tiny huge great vast tall short wide narrow
north south east west upper lower inner outer central left right
wooden iron steel stone glass paper leather copper brass plastic
first second third fourth fifth sixth seventh eighth ninth tenth
quiet calm gentle brave proud happy busy lazy wild shy bold
French German Spanish Italian Dutch Greek Polish Irish Swiss Danish
"""
_NOUNS = """
horse dog cat cow sheep goat pig fox wolf bear deer rabbit mouse lion tiger camel donkey monkey otter badger beaver
    squirrel elephant zebra pony mule rat bull lamb seal whale dolphin
apple pear plum peach cherry lemon lime grape melon banana mango fig olive onion carrot potato tomato bean pea
    cabbage pepper garlic turnip radish walnut almond berry pumpkin celery lettuce spinach ginger
baker butcher tailor farmer miner sailor soldier doctor nurse teacher lawyer judge clerk driver pilot painter singer
    dancer writer poet cook waiter guard hunter dentist plumber builder potter banker merchant priest actor
river lake hill valley forest meadow island harbor beach cliff canyon desert marsh pond creek bay cape ridge plain
    field grove cave coast shore stream mountain glacier swamp reef peak gorge delta
school church hotel abbey museum library market theater factory prison hospital station temple palace bakery clinic
    studio office shop store cafe inn gallery college chapel farm garage warehouse airport stadium cinema laundry
shirt coat hat cap glove scarf boot shoe sock belt dress skirt cloak vest gown apron collar sleeve button ribbon
    purse wallet ring necklace bracelet crown veil robe sweater tie hood sandal
spoon fork knife plate bowl cup mug jar pan pot tray jug dish glass brush broom bucket needle nail screw wrench
    drill saw axe shovel rake rope chain hook wheel pump valve
"""
_KINDS = """
score rank rating grade level weight size price cost value
tag label mark stamp pass slip card form note stub
"""


def _groups(text: str) -> list[list[str]]:
    """Each line is a group, and an indented line continues the one above."""
    return [line.split() for line in text.replace("\n ", " ").strip().splitlines()]


ADJECTIVES, NOUNS, KINDS = _groups(_ADJECTIVES), _groups(_NOUNS), _groups(_KINDS)
