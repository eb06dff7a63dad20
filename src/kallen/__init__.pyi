# lazy_loader reads this stub at run time, and accepts only relative imports.
from .amplitudes.external.madgraph import MadGraph as MadGraph
from .amplitudes.model_setup import compute_widths as compute_widths
from .amplitudes.process import Process as Process
from .comparison.api import compare as compare
from .density.api import fit as fit
from .event_model.api import fit_events as fit_events
from .events.concatenate import merge as merge
from .events.convert import convert as convert
from .events.convert import write_events as write_events
from .events.events import Events as Events
from .events.reader import read_events as read_events
from .generation.api import cross_section as cross_section
from .generation.api import generate as generate
from .generation.api import train as train
from .integration.api import integrate as integrate
from .montecarlo.weight_metrics import bootstrap_efficiency as bootstrap_efficiency
from .montecarlo.weight_metrics import effective_sample_size as effective_sample_size
from .montecarlo.weight_metrics import efficiency as efficiency
from .montecarlo.weight_metrics import partially_unweight as partially_unweight
from .montecarlo.weight_metrics import unweight as unweight
from .report.api import write_report as write_report
from .report.plots import plot as plot
from .samplers.mixture import Map as Map
from .serialization.archive import load as load
from .training.methods import Coupling as Coupling
from .training.methods import Foam as Foam
from .training.methods import Maf as Maf
from .training.methods import Multichannel as Multichannel
from .training.methods import Vegas as Vegas
from .utils.errors import InputError as InputError

__version__: str
