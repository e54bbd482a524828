"""The words that the verb miner knows. Verbs that name no visible action (be, have, get, want, know) are left out."""

VERBS = """
    add adjust aim align announce answer applaud apply approach argue arrange arrive ask assemble attach attack bake
    balance bandage bark baste bathe blanch blend blink boil bounce bow braid braise breathe brew broil browse brush
    buckle buff bury call caramelise caramelize carry carve celebrate change charge chase chat check cheer chew chill
    chisel chop clap clean click climb close coil collapse collect collide combine compare compete connect construct
    cook cough count cover crack crash crawl create crimp crochet crouch crumble crush cry cuddle curl cut dab dance
    debone decorate defend deflate deglaze defrost deliver demonstrate descend describe detach dice dip disassemble
    discard disconnect discuss dismount dissolve distribute dive divide dodge drag drain drape dredge dribble drift
    drill drip drizzle drop dry dump dunk edit embroider emulsify enter erase escape examine exercise exhale exit
    explain explode extend fasten fetch fill fillet fit fix flash flatten flex flick flip float fluff fold follow fry
    gallop garnish gather glaze glide glue grab grasp grate grease greet grill grip hammer harvest haul hike hop hover
    hug hunt ignite inflate inhale inject insert inspect install interview introduce jog join juggle jump kick kiss
    knead kneel knit knock laugh launch lean lick lift listen load look loosen lower lunge marinate march mash massage
    measure melt mend mince mix moisten mop mould mount move mow narrate nod open operate pack paddle paint pass pat
    pedal peel perform pick pierce pinch place play pluck plug plunge poach point poke polish pop pose pour practise
    pray preheat prepare press print prune pry pull pump punch puree push race raise rake reach react record reduce
    refill refrigerate reheat release remove repair replace rescue rinse rip roast roll rotate rub sail saute scan
    scatter scoop scramble scrape scratch scream screw scribble scroll scrub seal sear select separate serve sharpen
    shave shout shovel shred shuffle shut sieve sift simmer sip skate sketch ski skim skip slam slap slice slip smash
    smear smell smile sneeze sniff snip soak soften solder solve sort splash split spray spread sprinkle sprint squat
    squeeze squirt stab stack staple steer stir stitch stomp straighten strain stretch strip stroke stroll strum stumble
    submerge surf swallow sway swipe swirl tackle talk tap taste thaw thicken tickle tie tighten tilt toss touch tow
    trace transfer travel trim trot tuck tug tumble turn twirl twist type unbox unfold unload unlock unpack unplug
    unroll unscrew untie unwrap unzip vacuum wade walk wash watch wave weigh weld whip whisk whisper whistle wiggle wipe
    wrap wrestle yawn yell zip zoom
"""

NOUN_LIKE_VERBS = """
    bat bike block board bolt bowl box brown butter cap clamp clip coat colour color comb cool core cream crease cross
    cycle dress drum dust dye empty file film filter fire fish flour form frost hand heat hook ice iron juice knot label
    ladle land layer level light line lock loop mark microwave milk mold nail oil park paste pin pipe pitch plant plate
    pound practice present pulse rest rock row salt sand saw scale score season shape shell shower sign smoke smooth
    snap soap spoon stain stamp steam step stuff style switch tape test thread tip toast top train tune warm water wax
    wire zest
"""
"""Their plain and -s forms are more often nouns or adjectives, so they count only where a verb is expected."""

IRREGULAR_VERBS = """
    beat beaten, bend bent, bind bound, bite bit bitten, blow blew blown, break broke broken, bring brought,
    build built, burn burnt, buy bought, catch caught, choose chose chosen, creep crept, dig dug, dive dove,
    draw drew drawn, drink drank drunk, drive drove driven, eat ate eaten, fall fell fallen, feed fed, fight fought,
    fling flung, fly flew flown, freeze froze frozen, give gave given, grind ground, grow grew grown, hang hung,
    hide hid hidden, hit, hold held, kneel knelt, lay laid, lead led, leap leapt, leave left, lie lain, light lit,
    make made, meet met, mow mown, pay paid, put, read, ride rode ridden, ring rang rung, rise rose risen, run ran,
    saute sauteing, sell sold, send sent, set, sew sewn, shake shook shaken, shoot shot, show shown, sing sang sung,
    sink sank sunk, sit sat, sleep slept, slide slid, sow sown, speak spoke spoken, spill spilt, spin spun, spit spat,
    stand stood, steal stole stolen, stick stuck, strike struck, sweep swept, swim swam swum, swing swung,
    take took taken, teach taught, tear tore torn, tell told, throw threw thrown, wake woke woken, wear wore worn,
    weave wove woven, win won, wind wound, wring wrung, write wrote written
"""
"""Each base form, then the forms that the rules do not give."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


AMBIGUOUS_FORMS = _words(
    "bit bound building clothing dove dressing drunk evening filling frosting ground icing lead leaves left lighting "
    "ring rings rose seasoning shot show sink skies spoke stick sticks stuffing topping wind wound"
)
"""Forms of other verbs that are as doubtful as NOUN_LIKE_VERBS."""

NOT_ACTIONS = frozenset(
    pair.strip()
    for pair in """
        baking soda, baking powder, baking sheet, baking tray, baking dish, boiling water, chopping board, close to,
        close up, cooking oil, cooking show, cutting board, dry ingredients, frying pan, looks like, look like,
        make sure, making sure, mixing bowl, rolling pin, sewing machine, swimming pool, talk show, washing machine
    """.split(",")  # noqa: SIM905
)

DETERMINERS = _words("a an the my your his its our their some any another each every no few several many two three")
PREPOSITIONS = _words("about at by for from in into of on onto over through under with without")
BEFORE_VERBS = _words(
    "to i we you he she they who will can could should would must might please let's gonna don't just then "
    "i'll we'll you'll gently slowly carefully lightly quickly finely"
)
CLAUSE_OPENERS = _words(". , ; : ! ? and or now next first finally so also")
OBJECTS = _words("a an the it them this these those my your his her its our their some each everything both")
AFTER_VERBS = _words("up down off out away together back over in into on onto with for until to")
