"""The likelihood families. A new family needs one module here and one entry in `FAMILIES`."""

from longwise.families import zeros
from longwise.families.base import Family, FamilyParameter
from longwise.families.beta import BetaFamily, OrderedBetaFamily
from longwise.families.beta_binomial import BetaBinomialFamily
from longwise.families.binomial import BernoulliFamily, BinomialFamily
from longwise.families.gamma import GammaFamily
from longwise.families.gaussian import GaussianFamily
from longwise.families.log_normal import LogNormalFamily
from longwise.families.negative_binomial import NegativeBinomialFamily
from longwise.families.nominal import NominalFamily
from longwise.families.ordinal import OrdinalFamily
from longwise.families.poisson import PoissonFamily
from longwise.families.semicontinuous import HurdleGammaFamily, HurdleLogNormalFamily
from longwise.families.student_t import StudentTFamily

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        GaussianFamily(),
        StudentTFamily(),
        LogNormalFamily(),
        GammaFamily(),
        HurdleGammaFamily(),
        HurdleLogNormalFamily(),
        BetaFamily(),
        OrderedBetaFamily(),
        PoissonFamily(),
        NegativeBinomialFamily(),
        zeros.ZeroInflatedPoissonFamily(),
        zeros.ZeroInflatedNegativeBinomialFamily(),
        zeros.HurdlePoissonFamily(),
        zeros.HurdleNegativeBinomialFamily(),
        BernoulliFamily(),
        BinomialFamily(),
        BetaBinomialFamily(),
        OrdinalFamily(),
        NominalFamily(),
    )
}

__all__ = ["FAMILIES", "Family", "FamilyParameter"]
