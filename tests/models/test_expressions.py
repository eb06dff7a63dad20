import cmath

import pytest

from kallen import InputError
from kallen.models.expressions import evaluate_expression, format_expression, parse_expression

X, Z = 0.7, 0.3 - 1.1j


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1/2 - x/3/x**2", 0.5 - 1 / (3 * X)),
        ("-x**2 + 2**-1", 0.5 - X**2),
        ("(-2)**x*(x*z)**3", (-2) ** X * (X * Z) ** 3),
        ("complex(0,1)*cmath.sqrt(-x)*cmath.pi", -(X**0.5) * cmath.pi),
        ("cmath.log((-x + 0*z).conjugate())", cmath.log(-X)),
        ("z.conjugate()*z.real - z.imag + abs(z)", Z.conjugate() * 0.3 + 1.1 + abs(Z)),
        ("1/(x - 0.7) if x != 0.7 and not x < 0 else 5", 5),
        ("1 if 0 < x <= 0.5 or z == x else 2", 2),
        ("+".join(["x"] * 900), 900 * X),
    ],
    ids=lambda value: str(value)[:20],
)
def test_expression_has_python_value_and_survives_formatting(text, expected):
    expression = parse_expression(text)
    assert evaluate_expression(expression, {"x": X, "z": Z}) == pytest.approx(expected, rel=1e-12)
    assert parse_expression(format_expression(expression)) == expression


@pytest.mark.parametrize(
    "text",
    ["__import__('os').getcwd()", "x[0]", "lambda: 1", "x.y", "1 +", "1e999", "-" * 500 + "x", "9**9**9**9", "f(x)"],
    ids=lambda text: text[:20],
)
def test_expression_refuses_anything_but_arithmetic(text):
    with pytest.raises(InputError, match="the expression"):
        evaluate_expression(parse_expression(text), {"x": X})
