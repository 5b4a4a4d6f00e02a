"""The template language against Jinja, as transformers sets it up.

A template gives Jinja's text, or is refused. It never gives other text.
"""

# ruff: noqa: E501 (each case keeps to one line)

import json
import random
import warnings

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

DATA = {
    "s": ' \xc9t\xe9, it\'s <b>"\xdf"</b>\n\u3000x-y \U0001f9ed\x00\x7f\u200b ',
    "n": [0, -7, 3, 1.0, 2.5e-7, 1e16, -0.0, 0.1, 123456789.125, 10**25, True, None],
    "d": {"b": 1, "A": [1, {"c": None}], "items": "own", "": {}, "pop": []},
    "rows": [{"k": "b", "v": 2, "o": {"p": 1}}, {"k": "A", "v": 1}, {"k": "a", "v": 2, "o": {"p": 0}}],
}
MESSAGES = [{"role": "user", "content": "Hi", **DATA}]
PRELUDE = "".join(f"{{% set {key} = messages[0].{key} %}}" for key in DATA)

EXPRESSIONS = r"""
n ~ d ~ [s] ~ (1,) ~ () ~ (1, 'a') ~ none ~ x ~ [x]
[n, d, s]|tojson ~ d|tojson(indent=2, sort_keys=true) ~ s|tojson(true) ~ d|tojson(separators=(',', ':'))
{1: 2, none: 3, true: 4, 1.5: 5}|tojson ~ d|tojson(indent='\t') ~ [[]]|tojson(indent=0)
[7 / 2, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7.5 // -2, -7.5 % 2, 2 ** 10, 2 ** -1, -2 ** 2, 2 ** 3 ** 2, 1 + true]
[1_000, 0x1F, 0b11, 0o17, 1e3, 1.5E-3, 1e-5, 1e15 * 10, 0.1 + 0.2, -0.0, +3, --3, 'a' 'b' "c"]
'\x41\u00e9\U0001F9ED\101\0\q\'\"\\\a' ~ "}}%}" ~ {'a': {'b': 1}}
[1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'a' < 'B', [1, 2] < [1, 3], (1,) == [1], x == x, d == d.copy(), 1 != none]
['t' in s, 'b' in d, 3 in n, 1 in x, 'z' not in 'abc', not 1 in [1], '' in '', (1, 2) in {1: 2}.items()]
[0 or 'a', 1 and [], x or none, 'a' if x, 1 if 0 else 2 if 0 else 3, not not s]
['ab' * 2, 2 * [1], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ 2 + 3 if false else 1 + 2 * 3]
[s[1], s[-2], s[99], s[2:5], s[::-1], s[-3:], s[:-99], s[5:2], s[1:9:3], n[-1], n[::-5], n[9:2:-2], n.1, rows.0.k]
[d.items is callable, d['items'], d['keys'] is defined, d.pop is defined, d['pop'], s.title is defined, none.x]
[s.strip(), s.lstrip(' \xc9'), s.rstrip(none), s.split(), s.split(' ', 2), s.rsplit(' ', 2), s.rsplit(none, 1)]
[s.split(none, 1), ''.split(), ''.split(','), 'aaa'.rsplit('aa'), 'a\r\nb\n\nc\x85'.splitlines(), s.splitlines(true)]
[s.partition(','), s.rpartition('t'), s.partition('#'), s.rpartition('#'), '-'.join(d), s.removeprefix(' ')]
[s.startswith(('x', ' ')), s.endswith('t', 0, 3), s.find('t'), s.rfind('t'), s.find('t', 3), s.find('#'), s.count('t')]
[s.replace('t', 'TT', 1), 'abc'.replace('', '-'), ''.replace('', '-'), 'aaa'.replace('a', ''), 'ab'.replace('', '-', 2)]
[s.upper(), s.lower(), s.title(), s|title, s.strip().capitalize(), '\u039f\u03a3 \u0130'.lower(), '\ufb01x'.title()]
['12'.isdigit(), ''.isdigit(), '\xe9'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower(), 'A b'.isupper()]
['-5'.zfill(4), 'a'.ljust(3, '.'), 'a'.rjust(3), 'a'.center(4, '*'), 'ab'.center(5), n.index(3), n.count(1)]
['{} {{{}}}'.format(1, s), '{1}{0}{a}'.format(1, 2, a=[3]), '{:03d} {:.2f} {:>4} {:4}|{:<3}'.format(7, 2.675, 'a', 5, 1)]
['%s %r %d%% %5.1f %-3s|%03d' % (1, 'a', 2.9, 2.25, 'x', -4), '%(b)s' % d, '%s' % [1], '%s-%s'|format(1, 2)]
[d.get('b'), d.get('z'), d.get('z', 5), d.keys()|list, d.values()|length, d.items()|list, d|items|first, x|items|list]
[x|default('a'), none|default('a'), ''|d('a', true), x|default, x|length, x|list, x|trim, x|join, s|length, 5|string]
['<'|safe + '<\'&' + 'x', '<' + '<'|safe, '<'|safe ~ '<', s|e, s|e|e, ('<'|safe|trim) + '>', '<'|safe is escaped]
['a\n\nb\n'|indent, 'a\n\nb'|indent(2, true, true), 'a\nb'|indent('>'), 5|replace(5, 6), 'aXb'|trim('ab')]
['12'|int, ' 1_2 '|int, '1.9'|int, 'x'|int(7), 'ff'|int(base=16), -1.9|int, none|int, '1e2'|float, 'x'|float, 2|float]
[2.5|round, 2.675|round(2), 2.1|round(0, 'ceil'), 2.19|round(1, 'floor'), 3|round, -3|abs, -0.5|abs, d|attr('b')]
[rows|map(attribute='k')|join(','), rows|map(attribute='o.p', default=9)|list, d|map('upper')|list, none|map('e')|list]
[rows|selectattr('v', 'equalto', 2)|list, rows|rejectattr('o')|list, n|select|list, [1, 2]|reject('in', [1])|list]
[rows|sort(attribute='k'), rows|sort(attribute='v,k', reverse=true), d|sort(case_sensitive=true), 'bca'|sort]
[d|dictsort, {'a': 2, 'b': 1}|dictsort(by='value'), ['a', 'A', 'b']|unique|list, rows|unique(attribute='v')|list]
[['b', 'A']|min, ['b', 'C']|max(case_sensitive=true), rows|max(attribute='v'), []|min, rows|sum(attribute='v', start=1)]
[s|first, d|last, []|first, s|reverse, n|reverse|list, range(5)|batch(2)|list, 'abc'|batch(2, 0)|list, rows|join('', 'v')]
[range(3)|list, range(5, 0, -2)|list, range(2, 2)|list, range(9)[2:4]|list, dict(a=1), dict(d, b=2), dict([(1, 2)], **d)]
[4 is even, 3 is odd, 6 is divisibleby 3, 1 is in [1], 1 is gt(0), none is sameas none, 0 is sameas false, 'a' is lower]
'yes' if []|select else 'a generator is always true'
strftime_now('%Y %y %B %b %A %m %-d %j %%%Z')
""".strip().splitlines()

STATEMENTS = [
    "a \n  {% if 1 %}\n b\n {% endif %}\n  {{ 1 }}\n{# x #}\nc\r\n\u3000{% if 1 %} {% endif %}x\n\n",
    "a \n {{- 'b' -}} \n\u3000c {%+ if 1 +%}\n{%- endif -%} d {#- x -#} e\n  {#+ y +#}\n{#-#} f",
    "  {% raw %}\n{{ a }} {% b %}\n  {% endraw %}\nx {%- raw -%} y {%- endraw -%} z",
    "{% if 0 %}a{% elif none %}b{% elif 'x' %}c{% else %}d{% endif %}{% if 0 %}{% else %}e{% endif %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% for k in d %}{{ k }},{% endfor %}",
    (
        "{% for i in 'abc' %}{{ [loop.index, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
        "loop.previtem, loop.nextitem, loop.cycle(1, 2), loop.changed(i > 'a'), loop.depth] }}{% endfor %}"
    ),
    "{% for i in range(9) if i is odd %}{{ i }}{{ loop.last }}{{ loop.length }}{% else %}none{% endfor %}",
    "{% for i in [] %}{% else %}a{% endfor %}{% for i in [1] %}{% break %}{% else %}b{% endfor %}",
    "{% for i in range(9) %}{% if i == 1 %}{% continue %}{% elif i > 3 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% set t = namespace(on=true) %}{% for i in range(4) if t.on %}{{ i }}{% set t.on = i < 1 %}{% endfor %}",
    "{% set a = 1 %}{% for i in range(2) %}{{ a }}{{ b }}{% set a = a + 1 %}{% set b = 5 %}{% endfor %}{{ a }}{{ i }}",
    "{% set t = namespace({'a': 1}, b=2) %}{% set t.c %}x{% endset %}{% set p, q = 1, 2 %}{{ t.a, t['b'], t.c, t.z, q }}",
    "{% set g = [1, 2, 3]|select %}{{ g|first }}{{ g|list }}{{ g|list }}",
    "{% set a | trim | upper %} x{% set b = 1 %} {% endset %}{{ a }}{{ b }}{% filter replace('a', 'b') %}aa{% endfilter %}",
    "{% with a = 1, b = 2 %}{{ a + b }}{% endwith %}{{ a }}{% generation %}{% set c = 1 %}{% endgeneration %}{{ c }}",
    (
        "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, late }}{% endmacro %}{% set late = 4 %}"
        "{% for late in [5] %}{{ f(1) }}{{ f(1, c=3) }}{{ f(*[1, 2]) }}{{ f(**{'a': 7}) }}{% endfor %}"
    ),
    "{% macro f(i, j) %}{{ j is defined }}{% if i %}{{ i }}{{ f(i - 1)|upper }}{% endif %}{% endmacro %}{{ f(20) }}",
    "{% macro f(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, b=3) }}",
    "{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(a) f() %}{{ a }}{{ n[1] }}{% endcall %}",
    (
        "{% for v in [x, none, true, 1, 1.5, n[9], s, n, (), d, d.keys(), range(1), n|select, namespace(), range] %}"
        "{{ [v is defined, v is none, v is boolean, v is integer, v is float, v is number, v is string, v is mapping,"
        "v is sequence, v is iterable, v is callable, v is true, v is not false]|map('int')|join }} {% endfor %}"
    ),
]

FAULTS = """
x.y; x + 1; 'a' + 1; none + 'a'; 1 / 0; 1 % 0; n|select|length; x|tojson; 'a' in none; 1 in 'a'; 1 < 'a'; n[11][1:]
n.append(1); d.update(d); x(); s.split(''); s.index('#'); x|int; range(1, 2, 0); '%s' % (1, 2); d.items|tojson
"""

ATOMS = ["s", "n[1]", "n[3]", "d", "rows", "x", "none", "true", "0", "2", "-1", "1.5", "''", "'a b'", "'k'"]
ATOMS += ["[2, 1]", "['b', 'A']", "('a', 1)", "range(3)|list", "'7'"]
FORMS = [
    f"@ {symbol} @" for symbol in ("+", "-", "*", "/", "//", "%", "~", "==", "<", ">=", "in", "and", "or")
]
FORMS += [
    "not @",
    "-@",
    "@[@]",
    "s[@:]",
    "rows[::@]",
    "@ if @ else @",
    "[@, @]",
    "{'k': @}",
    "@.k",
    "@.get(@)",
]
FORMS += [f"@|{name}" for name in ("length", "first", "last", "list", "string", "trim", "upper", "title")]
FORMS += ["@|int", "@|float", "@|abs", "@|tojson"]
FORMS += [f"@|{name}|list" for name in ("reverse", "sort", "unique", "items", "select", "map(attribute=@)")]
FORMS += [
    "@|join(@)",
    "@|default(@)",
    "@|replace(@, @)",
    "@|min",
    "@|sum",
    "@|safe",
    "@|indent(@)",
    "@|dictsort",
]
FORMS += [f"@.{name}(@)" for name in ("split", "strip", "startswith", "find", "count", "join", "format")]


@pytest.fixture(scope="module")
def render(anegrad, tmp_path_factory):
    """render(source) gives our text and None, or None and our message."""
    folder = tmp_path_factory.mktemp("jinja")
    alphabet = {letter: i for i, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "messages").write_text(json.dumps(MESSAGES))

    def run(source):
        (folder / "chat_template.jinja").write_bytes((PRELUDE + source).encode())
        flags = ["--model", folder, "--messages", folder / "messages", "--generation-prompt", "--json"]
        done = anegrad("tokenize", *flags, status=None)
        assert done.returncode in (0, 1), source
        return (json.loads(done.stdout)["text"], None) if done.returncode == 0 else (None, done.stderr)

    return run


def reference(source):
    with warnings.catch_warnings(action="ignore"):
        return render_jinja_template([MESSAGES], chat_template=PRELUDE + source)[0][0]


def reference_or_none(source):
    try:
        return reference(source)
    except Exception:  # noqa: BLE001 a template can raise anything
        return None


@pytest.mark.parametrize("source", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS)
def test_a_template_gives_jinjas_text(render, source):
    assert render(source) == (reference(source), None)


def test_what_fails_in_jinja_fails_here(render):
    for expression in FAULTS.strip().replace("\n", "; ").split("; "):
        source = f"{{{{ {expression} }}}}"
        assert reference_or_none(source) is None, expression
        assert "the chat template fails: line 1: " in (render(source)[1] or ""), expression


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice(ATOMS)
    first, *rest = rng.choice(FORMS).split("@")
    return first + "".join(f"({random_expression(rng, depth - 1)}){part}" for part in rest)


def test_random_expressions_never_give_other_text(render):
    rng, n_same, n_refused = random.Random(0), 0, 0
    for _ in range(400):
        source = f"{{{{ [{random_expression(rng, 2)}] }}}}"
        expected, (text, _) = reference_or_none(source), render(source)
        if expected is not None:
            assert text in (expected, None), source
            n_same, n_refused = n_same + (text is not None), n_refused + (text is None)
    assert n_same > 150
    assert n_refused < 0.03 * n_same
