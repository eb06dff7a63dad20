"""A small UFO model in Python 2 syntax: QED and QCD of an electron and a u quark, with two scalars and a neutralino."""

FILES = {
    "__init__.py": "import particles\nprint 'loaded'\nraise SystemExit\n",
    "parameters.py": """from object_library import all_parameters, Parameter
print "reading parameters"
ZERO = Parameter(name='ZERO', nature='internal', type='real', value='0.0', texname='0')
aS = Parameter('aS', 'external', 'real', 0.118, '\\alpha _s', 'SMINPUTS', [3])
y = Parameter(name='y', nature='external', type='real', value=0.5, texname='\\upsilon', lhablock='TOY', lhacode=[1])
y2 = Parameter(name='y2', nature='external', type='real', value=0.25, lhablock='TOY', lhacode=[2])
kappa = Parameter(name='kappa', nature='external', type='real', value=3/2, lhablock='TOY', lhacode=[3])
MS = Parameter(name='MS', nature='external', type='real', value=100, lhablock='MASS', lhacode=[25])
MX = Parameter(name='MX', nature='external', type='real', value=-30, lhablock='MASS', lhacode=[1000022])
WS = Parameter(name='WS', nature='external', type='real', value=1., lhablock='DECAY', lhacode=[25])
WP = Parameter(name='WP', nature='external', type='real', value=2., lhablock='DECAY', lhacode=[99])
G = Parameter(name='G', nature='internal', type='real', value='2*cmath.sqrt(aS)*cmath.sqrt(cmath.pi)')
MP = Parameter(name='MP', nature='internal', type='real', value='double(MS)/y')
mixed = Parameter(name='mixed', nature='internal', type='complex', value='y + kappa*aS')
""",
    "function_library.py": """import cmath
complexconjugate = Function(name='complexconjugate', arguments=('z',), expression='z.conjugate()')
double = Function(name='double', arguments=('z'), argstype=(float,), expression='2*z if z.real > 0 else 0')
""",
    "particles.py": """from __future__ import division
import parameters as Param
e = Particle(11, 'E-', 'E+', 2, 1, Param.ZERO, Param.ZERO, 'e', 'e', -1, LeptonNumber=1)
e__plus__ = e.anti()
u = Particle(2, 'u', 'u~', 2, 3, Param.ZERO, Param.ZERO, 'u', 'u', 2/3, LeptonNumber=0)
u__tilde__ = u.anti()
g = Particle(21, 'G', 'G', 3, 8, Param.ZERO, Param.ZERO, 'G', 'G', 0)
S = Particle(25, 'S', 'S', 1, 1, Param.MS, Param.WS, 'S', 'S', 0)
Phi = Particle(99, 'Phi', 'Phi', 1, 1, Param.MP, Param.WP, 'P', 'P', 0)
X = Particle(1000022, 'chi', 'chi', 2, 1, Param.MX, Param.ZERO, 'X', 'X', 0)
gh = Particle(82, 'gh', 'gh~', -1, 8, Param.ZERO, Param.ZERO, 'c', 'c', 0, GhostNumber=1)
gh__tilde__ = gh.anti()
G0 = Particle(250, 'G0', 'G0', 1, 1, Param.MS, Param.ZERO, 'G0', 'G0', 0, goldstone=True)
u.counterterm = {(1, 0, 0): CTParam.uWcft.value}
""",
    "lorentz.py": """try:
\timport form_factors as ForFac
except ImportError, error:
\tpass
FFV = Lorentz(name='FFV', spins=[2, 2, 3], structure='Gamma(3,2,1)')
FFS = Lorentz(name='FFS', spins=[2, 2, 1], structure='ProjM(2,1) + ProjP(2,1)')
UUV = Lorentz(name='UUV', spins=[-1, -1, 3], structure='P(3,2)')
SSS = Lorentz(name='SSS', spins=[1, 1, 1], structure='1')
""",
    "couplings.py": """GC_1 = Coupling(name='GC_1', value='complex(0,1)*G', order={'QCD': 1})
GC_2 = Coupling(name='GC_2', value='-(complex(0,1)*y)', order={'NP': 1})
GC_3 = Coupling(name='GC_3', value='complex(0,1)*complexconjugate(mixed)', order={'NP': 1})
GC_4 = Coupling(name='GC_4', value='complex(0,1)*(y2 - 0.25)', order={'NP': 1})
GC_5 = Coupling(name='GC_5', value='complex(0,1)*kappa*MS', order={'NP': 1})
""",
    "coupling_orders.py": """QCD = CouplingOrder(name='QCD', expansion_order=99, hierarchy=1)
NP = CouplingOrder(name='NP', expansion_order=2, hierarchy=3)
""",
    "vertices.py": """from . import particles as P
V_1 = Vertex('V_1', [P.u__tilde__, P.u, P.g], ['T(3,2,1)'], [L.FFV], {(0, 0): C.GC_1})
V_2 = Vertex('V_2', [P.e__plus__, P.e, P.S], ['1'], [L.FFS], {(0, 0): C.GC_2})
V_3 = Vertex('V_3', [P.u__tilde__, P.u, P.S], ['Identity(1,2)'], [L.FFS], {(0, 0): C.GC_3})
V_4 = Vertex('V_4', [P.X, P.X, P.S], ['1'], [L.FFS], {(0, 0): C.GC_4})
V_5 = Vertex('V_5', [P.S, P.S, P.Phi], ['1'], [L.SSS], {(0, 0): C.GC_5})
V_6 = Vertex('V_6', [P.gh, P.gh__tilde__, P.g], ['f(1,2,3)'], [L.UUV], {(0, 0): C.GC_1})
V_7 = Vertex('V_7', [P.e__plus__, P.e, P.G0], ['1'], [L.FFS], {(0, 0): C.GC_2})
""",
    "restrict_no_kappa.dat": "Block TOY\n 1 9.999999e-1\n 2 0.25\n 3 0\nBlock MASS\n 25 60\n 1000022 -60\n",
}


def write_toy_model(parent_directory, replacements=None, **extra_files):
    """Write the model, with each key of `replacements` replaced in its files, and return its directory."""
    directory = parent_directory / "toy"
    directory.mkdir(exist_ok=True)
    files = FILES | {f"{name}.py": text for name, text in extra_files.items()}
    for old_text, new_text in (replacements or {}).items():
        assert any(old_text in text for text in files.values()), old_text
        files = {name: text.replace(old_text, new_text) for name, text in files.items()}
    for name, text in files.items():
        (directory / name).write_text(text)
    return directory
