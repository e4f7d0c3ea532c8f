"""Residual covariance. `queries` answers for any model; the other modules define the structures over visits.

A new structure is one subclass of `CovarianceStructure`, and one entry of `STRUCTURES`.
"""

from longwise.model.covariance.antedependence import Antedependence
from longwise.model.covariance.autoregressive import Autoregressive, ContinuousAutoregressive
from longwise.model.covariance.base import CovarianceStructure
from longwise.model.covariance.compound_symmetry import CompoundSymmetry
from longwise.model.covariance.toeplitz import Toeplitz
from longwise.model.covariance.unstructured import Unstructured

STRUCTURES: dict[str, CovarianceStructure] = {
    structure.name: structure
    for structure in (
        Unstructured("us", has_visit_sds=True),
        CompoundSymmetry("cs"),
        CompoundSymmetry("csh", has_visit_sds=True),
        Autoregressive("ar1"),
        Autoregressive("ar1h", has_visit_sds=True),
        Toeplitz("toep"),
        Toeplitz("toeph", has_visit_sds=True),
        Antedependence("ad"),
        Antedependence("adh", has_visit_sds=True),
        ContinuousAutoregressive("car1"),
    )
}
