"""Small templates for make_chats.py, which between them use all that Keel's Jinja has. Some must fail."""

from typing import Any

VARIABLES: dict[str, Any] = {
    "s": ' \u2003Hé said: "it\'s 長崎" ⛵\t\n',
    "d": {"b": 1, "a": [True, None, 2.5], "items": "own", "pop": 0, "é": {"z": "'", "y": '"'}},
    "l": [3, 1, 2],
    "people": [
        {"name": "cy", "age": 30, "job": {"rank": "b"}},
        {"name": "Di", "age": 25, "job": {"rank": "A"}},
        {"name": "al", "age": 30},
    ],
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}, {"n": 4}]}, {"n": 5}],
    "numbers": [0, -0.0, 1.0, 0.1, 1e15, 1e16, 1e-4, 1e-5, 1.5e300, 2**63, -(10**30), 123456789.125],
    "odd": '\x00\x1f\x7f\x85\xa0\xad\u200b\u2028\\/\b\f\r\U000e0001😀<>&"',
    "wide": {f"k{i}": i for i in range(40, 0, -1)},
}

# Each line is printed on its own.
EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 1 ~ 2 * 3, +true, - - 1, -l[0]|abs, true + true
7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 1 // 0.1, 6 / 3
0x1f, 0b101, 0o17, 1_000, 1e3, 1.5E-3, [[1, 2]].0.1
1 / 0
1 % 0
1 + 'a'
'a' + none
'a' + missing
[1] + (2,)
1 < 'a'
missing < 1
1 < 2 < 3, 1 < 2 > 3, 1 == 1.0 == true, 'a' < 'b' <= 'b', [1, 2] < [1, 3], [] == (), missing == missing, none != 0
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, d.keys() == d.keys(), {1: 'a', true: 'b', 1.0: 'c'}, {(1, 2): 3}[1, 2]
{[]: 1}
0 or '' or [] or 'x', 1 and 0 and missing.x, not 1 == 2, not none, none or missing
'a' if false, 'a' if true else 'b', 'a' if false else 'b' if false else 'c'
'é' in s, 'x' not in s, 1 in l, 'a' in d, 1 in missing, missing in l, 2 in range(3), ('b', 1) in d.items()
1 in 'a'
'a' in none
[] in d
'ab' * 2, 2 * 'ab', 'a' * -1, [1] * 3, (1,) * 2, l + [4], (1,) + (2,)
'a' "b" 'c', '\n\t\\\'\"\x41\101\u00e9\U0001F600\d', "'", '"', '}}', '%}'
(), (1,), (1), [1,], {'a': 1,}, {'a': {'b': 1}}
numbers
numbers|tojson
numbers[9] > 1, numbers[9] is integer, numbers[9] == numbers[9], numbers[10] < 0
d
[odd, s]
missing
[missing, none, true]
missing.x
missing['x']
missing()
missing|length, missing|list, missing ~ 'a', missing|string, missing|trim, missing|upper, missing|join
missing|tojson
missing|int
none.x, none['x'], l.x, l[9], d.z, d[0], s.x, 1[0], l['0']
d.b, d['a'][2], d.a.1, d['items'], d.items is callable, d['pop'], d.pop is defined, d['keys'] is defined
d.get('b'), d.get('z'), d.get('z', 4), d.keys(), d.values(), d.items(), d.copy() == d
wide.k1, wide['k40'], wide.k0, wide|first, wide|length, dict(wide, k7=0).k7
d.keys()[0], d.keys()|list, d|list, d|items|list, missing|items|list
l|items|list
d.update({})
l.append(1)
l.pop()
l.index(1), l.count(3), l.copy()
l.index(7)
l[-1], l[-4], l[1:], l[:-1], l[::-1], l[::2], l[5:], l[-9:9], l[2:0:-1], l[:], l[none:2], (1, 2)[1:], l[true]
s[3], s[-3], s[2:5], s[-8:-2], s[::-1], s[1::3], s[99], s[-99], s[99:], s[5:2], 'é'[-1], 'é'[-2], ''[-1]
l[::0]
tools[1:]
d[1:]
s|length, s|list, s|first, s|last, s|reverse, ''|first, []|last, d|last, l|count
none|length
none|list
s.strip(), s.lstrip(), s.rstrip(), s|trim, 'éaé'.strip('é'), 'xya'|trim('yx'), '\x1c\x85a\u200b'.strip(), none|trim
s.split(), s.split(' '), s.split(none, 1), s.rsplit(none, 1), s.rsplit(' ', 2), s.split(sep='i', maxsplit=1)
''.split(), ''.split(','), 'aaa'.split('aa'), 'aaa'.rsplit('aa'), 'a\r\nb\rc\u2028\n'.splitlines()
'a\r\nb\n'.splitlines(true), 'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
s.split('')
s.upper(), s.lower(), s.title(), s|title, s.swapcase(), 'éCOLE x'|capitalize, 'a-b_c (d'|title, none|upper
'ßﬁǆİ ΟΔΟΣ Σ'.upper(), 'ßﬁǆİ ΟΔΟΣ Σ'.lower(), 'ßa ﬁa ǆa'.title(), 'Maße'.casefold()
s.startswith(' '), s.endswith(('x', '\n')), s.startswith('Hé', 2), 'a'.startswith('', 2), 'abc'.endswith('b', 0, 2)
s.startswith(none)
s.find('長'), s.find('z'), s.rfind('i'), s.index('é'), s.count('i'), s.count(''), s.find('i', 8), s.find('i', -4)
s.index('z')
s.replace('i', 'II'), s.replace('i', '', 1), 'éa'.replace('', '-'), 'éa'.replace('', '-', 2), 121|replace(1, 3)
'abc'.removeprefix('a'), 'abc'.removesuffix('bc'), 'abc'.removesuffix('x'), '-'.join(['a', 'b']), '-'.join(d)
'-'.join(l)
'é'.center(4), 'ab'.center(5, '*'), 'é'.ljust(3, '.'), 'é'.rjust(3), '-5'.zfill(4), 'a'|center(4)
'12'.isdigit(), '²'.isdigit(), '½'.isnumeric(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' '.isspace()
'a1'.islower(), '1'.isupper(), 'Ab Cd'.istitle(), 'é'.isascii(), '\n'.isprintable(), '٣'.isdecimal()
'%s|%5s|%-5s|%.2s|%r|%%' % ('é', 'é', l, 'abc', 'a'), '%(b)s' % d, '%s' % l, '%s-%s'|format(1, 2), '%(a)s'|format(a=1)
'%d|%03d|%+d|%x|%#X|%.3d|%5.1f|%e|%g|%d' % (5, -5, 5, 255, 255, 7, 2.25, 1234.5, 1e-5, 2.9)
'%s %s' % 1
'%s' % (1, 2)
'{} {}'.format(1, 'é'), '{1}{0}{{}}'.format('a', 'b'), '{x!r} {p[0].name}'.format(x='a', p=people), '{b}'.format_map(d)
'{:>4}|{:é^5}|{:<3}|{:05d}|{:,}|{:.2f}|{:+.1%}|{:#x}|{:.1}'.format('a', 'b', 1, -42, 1234567, 2.675, 0.256, 255, 'ab')
'{}{}'.format(1)
'{'.format(1)
d|tojson
d|tojson(indent=2)
d|tojson(true), d|tojson(sort_keys=true), d|tojson(separators=(',', ':')), l|tojson(indent='\t'), l|tojson(indent=0)
odd|tojson ~ odd|tojson(ensure_ascii=true)
{1: (), none: {}, 2.5: false, true: 1}|tojson(indent=1), ('nan'|float)|tojson, ('-inf'|float)|tojson
l|map('string')|tojson
d.keys()|tojson
l|tojson(pretty=true)
odd|e, '<'|e|e, '<'|safe|forceescape, '<' + '<'|safe + '"', '<'|safe ~ '<', ('<'|safe|trim) + '<', '<'|safe is escaped
'a\n\nb\n'|indent, 'a\nb'|indent(2, true), 'a\n\nb'|indent('>', blank=true), ''|indent(first=true)
1|indent
'one two three four'|truncate(9), 'one two three four'|truncate(9, true, '…', 0), 'ab'|truncate(3), s|wordcount
'12'|int, ' -3 '|int, '2.7'|int, 'x'|int, 'x'|int(9), '0x1F'|int(base=16), -2.7|int, none|int, '1_0'|int, true|int
'1.5'|float, 'x'|float, 2|float, none|float(1), '+1e2'|float, -1.5|abs
2.5|round, 3.5|round, 2.675|round(2), 25|round(-1), 7|round, 2.1|round(0, 'ceil'), 2.99|round(1, 'floor')
missing|default('a'), none|default('a'), ''|d('a', true), missing|default, 0|default(1, boolean=true)
l|sort, l|sort(reverse=true), ['b', 'A', 'a']|sort, ['b', 'A', 'a']|sort(case_sensitive=true), l|reverse|list
people|sort(attribute='age,name')|map(attribute='name')|list, people|sort(true, attribute='age')|join(',', 'name')
[1, 'a']|sort
{'b': 1, 'A': 2}|dictsort, {'b': 1, 'A': 2}|dictsort(by='value'), {'b': 1, 'a': 2}|dictsort(reverse=true)
l|min, l|max, []|max, people|max(attribute='age'), l|sum, people|sum('age', 1), [[1], [2]]|sum(start=[])
['a', 'A', 1, true]|unique|list, people|unique(attribute='age')|list|length, l|join, l|join(', '), [none, d]|join
people|map(attribute='job.rank', default='-')|list, l|map('string')|map('center', 3)|list, none|map('x')|list
people|map(attribute='job.rank')|list
l|select('odd')|list, l|reject('>', 1)|list, [0, 1]|select|list, l|select('in', [1, 2])|list, none|select|list
people|selectattr('job')|list|length, people|rejectattr('age', 'equalto', 30)|list, people|selectattr('x')|first
true if l|select('>', 9) else false
l|select|length
l|select|last
l|batch(2)|list, l|batch(2, 0)|list, l|slice(2)|list, l|slice(2, 0)|list, d|attr('b')
people|groupby('age'), people|groupby('age')|map(attribute='grouper')|list, (people|groupby('name'))[0].list
range(3)|list, range(1, 7, 2)|list, range(3, 0, -1)|list, range(0)|list, range(5)[-1], range(9)[2:4]|list
range(100001)|length
range(1.5)
dict(a=1), dict([('a', 1)], b=2), namespace(a=1), namespace({'a': 1}).a, namespace(a=1)['a'], namespace().a
namespace(_a=1)
dict(*[d], **{'b': 2}).b, strftime_now('%%Y') , strftime_now('%Y-%m-%d')|length, strftime_now is defined
raise_exception('no')
1 is odd, 2 is even, 6 is divisibleby 3, 6 is divisibleby(4), 1 is not in l, 1 is lt 2, 'a' is lower, 'a' is upper
none is sameas none, 0 is sameas false, l is sameas l, [] is sameas [], 'trim' is filter, 'x' is test, 1 is eq 1 and 2
messages, tools, documents, add_generation_prompt, bos_token, eos_token, sep_token is defined
""".strip().split("\n")

TYPE_TESTS = "boolean callable defined false float integer iterable mapping none number sequence string true undefined"

STATEMENTS = [
    *(
        "{% for v in [z, none, true, 0, 1.5, 's', [], (), {}, d.keys(), l|select, range(1), namespace(), range] %}"
        f"{{{{ (v is {test})|int }}}}{{% endfor %}}"
        for test in TYPE_TESTS.split()
    ),
    # White space
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {{ 1 }}\n  {# c #}\nd\n\n",
    "a \n {%- if true -%} \n b {{- 1 -}} \u2003 c {#- x -#} d {%- endif %} e",
    "  {%+ if true +%}\n a {% endif %}\n\n {#+ x +#}\n{{+ 1 }}  {% if true %} {% endif %}",
    "a\r\n  {% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r\nf\r\n",
    " {% raw %}\n{{ x }} {% if %}\n  {% endraw %}\n{%- raw -%} a {%- endraw -%} b { } }} %} #}",
    "{{ {'a': {'b': 1}}}}{{ 'a\\\nb' }}{{1-1-}} {%if 1:%}é{%endif%}{% set é = 1 %}{% print é %}",
    # Loops
    "{% for x in l %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length, "
    "loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.changed(x > 2), loop.depth }}{% endfor %}",
    "{% for x in range(9) if x is odd %}{{ x }}/{{ loop.length }}{{ ',' if not loop.last }}{% endfor %}",
    "{% set n = namespace(go=true) %}{% for x in l if n.go %}{{ x }}{% set n.go = x > 2 %}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x > 3 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in [] %}a{% else %}b{% endfor %}{% for x in l %}{% break %}{% else %}c{% endfor %}"
    "{% for x in l %}{% else %}d{% endfor %}{% for x in missing %}e{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}"
    "{% for c in 'é長' %}{{ c }}.{% endfor %}{% for x in 1, 2 %}{{ x }}{% endfor %}",
    "{% for t in tree recursive %}{{ t.n }}@{{ loop.depth0 }}({{ loop(t.kids) }}){% endfor %}",
    "{% for a in l %}{% set o = loop %}{% for b in l %}{{ o.index }}{{ loop.index }} {% endfor %}{% endfor %}",
    "{% set g = l|select %}{{ g|first }}{{ g|list }}{{ g|list }}",
    "{% for x in none %}{% endfor %}",
    "{% for a, b in l %}{% endfor %}",
    "{% for a, b in [l] %}{% endfor %}",
    # Scopes
    "{% set x = 0 %}{% for i in l %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in l %}{% if loop.first %}{% set y = 1 %}{% endif %}[{{ y }}]{% endfor %}",
    "{% if true %}{% set l = l[1:] %}{% endif %}{{ l }}{% set a, b = 1, 2 %}{% set a, b = b, a %}{{ a }}{{ b }}",
    "{% with a = 1, l = 2, c = l %}{{ a, l, c }}{% set z = 1 %}{% endwith %}{{ a }}{{ z }}",
    "{% set n = namespace(a='') %}{% for i in l %}{% set n.a = n.a ~ i %}{% endfor %}"
    "{% set p = n.a %}{{ p ~ 'x', p ~ 'y', p }}{% set n.b, c = 1, 2 %}{{ n }}",
    "{% set d.b = 2 %}",
    "{% set x %}a{% set y = 1 %}{{ y }}{% endset %}{{ x }}{{ y }}{% set z | upper | list %}bc{% endset %}{{ z }}",
    "{% filter upper | replace('A', '-') %}a{{ s }}{% endfilter %}",
    "{% generation %}\n a{% set x = 1 %}\n {% endgeneration %}{{ x }}",
    # Macros
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m() }}{{ m }}",
    "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1, 2, z=3) }}{{ m(*l)|length }}",
    "{% macro m(n) %}{{ n }}{{ m(n - 1) if n }}{% endmacro %}{{ m(100) }}",
    "{% macro a() %}{{ b() }}{{ x }}{{ i }}{% endmacro %}{% macro b() %}b{% endmacro %}{% set x = 1 %}"
    "{% for i in l %}{% set x = 2 %}{{ a() }}{% endfor %}",
    "{% for i in l %}{% macro m() %}{{ i }}{% endmacro %}{{ m() }}{% endfor %}",
    "{% macro m(t) %}<{{ caller(t) if caller }}>{% endmacro %}{% call(x) m(1) %}{{ x }}{{ l }}{% endcall %}{{ m(2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}{% endmacro %}{% call m() %}{% endcall %}",
    "{% set c = cycler('a', 'b') %}{% set j = joiner('|') %}{% for x in l %}{{ j() }}{{ c.next() }}{% endfor %}"
    "{{ c.current }}{{ c.reset() }}{{ c.current }}",
    # Errors, and errors that are never reached
    "{% if false %}{{ 1|unheard_of }}{{ 1 is unheard_of }}{% endif %}{{ 1 if true else 1|unheard_of }}",
    "{% if true %}{{ 1|unheard_of }}{% endif %}",
    "{% for x in [] %}{{ 1|unheard_of }}{% endfor %}",
    *("{% if true %}", "{% endif %}", "{% for x in l %}{% endif %}", "{% break %}", "{% do 1 %}", "{% %}"),
    *("{{ }}", "{{ 1", "{{ 'a }}", "{{ (1 }}", "{{ 1) }}", "{{ 1 2 }}", "{{ a ? b }}", "{# a", "{% raw %}a"),
    *("{% set 1 = 2 %}", "{% set true = 2 %}", "{% include 'x' %}", "{{ '\\x1' }}"),
]

SNIPPETS = ["{{ " + expression + " }}" for expression in EXPRESSIONS] + STATEMENTS
