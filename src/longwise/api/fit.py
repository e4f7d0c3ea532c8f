"""The public result of a fit."""

from __future__ import annotations  # so that `help` does not evaluate the TYPE_CHECKING imports

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from longwise.posterior import display
from longwise.posterior.result import Posterior
from longwise.report.publishing import add_report, save_report
from longwise.storage.csv_export import write_csv
from longwise.storage.output_directory import SUMMARY_FILE, OutputDirectory, lock_output_directory

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure

    from longwise.api.risks import DynamicPrediction, RiskValidation
    from longwise.evaluation.predictive_checks import PredictiveChecks
    from longwise.evaluation.shrinkage.analysis import ShrinkageResult
    from longwise.posterior.estimands import DerivedResult
    from longwise.report.document import Report

POSTERIOR_FILE_NAME = "posterior.nc"


class Fit(Posterior):
    """A fitted model. Print it or read its `summary`, and check `converged` before using its estimates."""

    def __repr__(self) -> str:
        return "\n".join([display.render_text(display.build_renderable(self)), *self._list_misfits()])

    def _repr_html_(self) -> str:
        alerts = (f"<p><strong>{html.escape(line)}</strong></p>" for line in self._list_misfits())
        return "\n".join([*alerts, display.render_html(self)])

    def _list_misfits(self) -> list[str]:
        from longwise.evaluation.misfit import find_misfits

        return [f"Misfit: {message}" for message in find_misfits(self)]

    def to_datatree(
        self,
        groups: str | Sequence[str] = (),
        *,
        subject: str | Sequence[str] = (),
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.DataTree:
        """Return the draws in ArviZ's layout: the groups of posterior.nc, and any in `groups`.

        Parameters
        ----------
        groups : str or sequence of str
            "all", or any of "observed_data", "posterior_predictive", "prior", "prior_predictive", "log_prior"
            and "log_likelihood". The log likelihood is each subject's, with its effects integrated out.
        subject : str or sequence of str
            The columns that identify a subject in "log_likelihood". The default is the model's subject.
        draws : int, optional
            The maximum number of draws per chain, evenly spaced. The default is all of them, or those with stored
            effects if a group needs the effects.
        seed : int
            The random seed of the simulated groups.
        """
        from longwise.evaluation.datatree import build_datatree

        return build_datatree(self, _wrap_names(groups), _wrap_names(subject), draws, seed)

    def draws(self, parameters: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return the posterior draws, with a column for each parameter and an index of chain and draw.

        Parameters
        ----------
        parameters : str or sequence of str, optional
            Labels such as "arm[drug]" or "sd residual". The default is every row of the summary.
        """
        from longwise.posterior.draw_tables import tabulate_parameter_draws

        return tabulate_parameter_draws(self, None if parameters is None else _wrap_names(parameters))

    def plot(
        self,
        kind: str | None = None,
        x: str | None = None,
        *,
        by: str | None = None,
        observed: bool = True,
        **keys: Any,
    ) -> Figure:
        """Plot posterior medians with intervals, on a new matplotlib figure that is not registered with pyplot.

        Parameters
        ----------
        kind : {"profile", "effects", "forest", "survival", "hazard_ratios"}, optional
            "profile" is the means over time, averaged over the subjects. "effects" is the means along `x`, with
            the other covariates at their defaults. "forest" is the coefficients, or else the quantity of `keys`.
            "survival" is the curves of `survival`, and "hazard_ratios" is a forest of `hazard_ratios`. The default
            is "profile", or "survival" for a model without outcomes.
        x : str, optional
            The covariate to vary. For a profile, the default is the time.
        by : str, optional
            A second covariate, with a line for each value. For a profile, the default is the arm.
        observed : bool
            Whether to add the observed means, or the Kaplan-Meier curves, to curves that they are comparable with.
        **keys
            The keys of a `[[quantity]]` table, such as `of`, `at`, `compare` and `level`; or those of
            `[[survival]]` or `[[hazard_ratio]]`.
        """
        from longwise.report.plots import plot_estimates

        return plot_estimates(self, kind, x, by, observed, keys)

    def quantity(self, of: Any = (), *, summary: bool = True, **keys: Any) -> pd.DataFrame:
        """Estimate means, totals, slopes, expressions of them, or their contrasts.

        Parameters
        ----------
        of : str, sequence of str or mapping
            Outcomes or expressions, optionally by name. The default is every outcome.
        summary : bool
            Whether to summarize the draws (the default), or to return one row for each draw.
        **keys
            The other keys of a `[[quantity]]` table, such as `at`, `vary`, `compare` and `slope`.
        """
        from longwise.posterior import estimands

        return _tabulate_result(estimands.compute_quantity(self, of=of, **keys), summary)

    def hazard_ratios(self, of: Any = (), *, summary: bool = True, **keys: Any) -> pd.DataFrame:
        """Estimate the hazard ratios of the events' covariates and associations.

        Parameters
        ----------
        of : str or sequence of str
            The events. The default is all of them.
        summary : bool
            Whether to summarize the draws (the default), or to return one row for each draw.
        **keys
            The other keys of a `[[hazard_ratio]]` table: `per`, `at` and `level`.
        """
        from longwise.posterior import estimands

        return _tabulate_result(estimands.compute_hazard_ratios(self, of=of, **keys), summary)

    def survival(self, of: Any = (), *, summary: bool = True, **keys: Any) -> pd.DataFrame:
        """Estimate survival, cumulative incidence, restricted means or counts by arm, and compare the arms.

        Parameters
        ----------
        of : str or sequence of str
            The events. The default is all of them.
        summary : bool
            Whether to summarize the draws (the default), or to return one row for each draw.
        **keys
            The other keys of a `[[survival]]` table, such as `measure`, `times`, `by` and `mediation`.
        """
        from longwise.posterior import estimands

        return _tabulate_result(estimands.compute_survival(self, of=of, **keys), summary)

    def estimand(self, **keys: Any) -> pd.DataFrame:
        """Compare the arms at one visit under an assumption about what follows dropout, by multiple imputation.

        Parameters
        ----------
        **keys
            The keys of an `[[estimand]]` table, such as `compare`, `at`, `strategy`, `delta` and `events`.

        Returns
        -------
        pandas.DataFrame
            One row for each strategy, delta and arm other than the reference. Its `attrs["caption"]` describes
            the method. Under a reference-based strategy, `se` is information-anchored.
        """
        from longwise.posterior.estimands.dropout.requests import compute_estimand

        return compute_estimand(self, **keys).table

    def tipping_point_plot(self, **keys: Any) -> Figure:
        """Plot an estimand and its interval against delta.

        Parameters
        ----------
        **keys
            As for `estimand`, with several values of `delta`.
        """
        from longwise.posterior.estimands.dropout.requests import compute_estimand
        from longwise.report.dropout import render_tipping_points

        return render_tipping_points(compute_estimand(self, **keys))

    def imputed_data(self, count: int = 20, **keys: Any) -> pd.DataFrame:
        """Return stacked data sets in which an outcome is imputed for every subject and visit.

        Parameters
        ----------
        count : int
            The number of data sets.
        **keys
            The keys of an `[[estimand]]` table that define the imputation, such as `strategy`, `delta` and `events`.
        """
        from longwise.posterior.estimands.dropout.requests import build_imputed_data

        return build_imputed_data(self, count, **keys)

    def covariance(self, *, summary: bool = True, **keys: Any) -> pd.DataFrame:
        """Estimate the outcomes' covariances or correlations on the link scale.

        Parameters
        ----------
        summary : bool
            Whether to summarize the draws (the default), or to return one row for each draw.
        **keys
            The keys of a `[[covariance]]` table, such as `correlation`, `component` and `lag`.
        """
        from longwise.posterior import estimands

        return _tabulate_result(estimands.compute_covariance(self, **keys), summary)

    def cross_lags(self) -> pd.DataFrame:
        """Estimate the autoregressions and cross-lags of `var1`, raw and standardised within subjects."""
        from longwise.posterior import estimands

        return estimands.prepare_cross_lag_results(self).build_cross_lags().table

    def impulse_responses(self, steps: int = 6) -> pd.DataFrame:
        """Estimate each outcome's response under `var1` to a rise of one sd in each outcome.

        Parameters
        ----------
        steps : int
            The largest number of time steps after the impulse.
        """
        from longwise.posterior import estimands

        return estimands.prepare_cross_lag_results(self).build_impulse_responses(steps).table

    def networks(self) -> pd.DataFrame:
        """Estimate the edges of the temporal, contemporaneous and between-subject networks of `var1`."""
        from longwise.posterior import estimands

        return estimands.prepare_cross_lag_results(self).build_networks().table

    def baseline(self, **keys: Any) -> pd.DataFrame:
        """Describe the subjects at baseline, or else at their first visit, by arm.

        Parameters
        ----------
        **keys
            The keys of the `[baseline]` table, such as `columns`, `by` and `smallest_cell`.
        """
        from longwise.posterior import estimands

        return estimands.compute_baseline(self, **keys).table

    def results(self) -> list[DerivedResult]:
        """Return the derived tables that the model requests, or the default set, each in tidy and wide form."""
        from longwise.posterior import estimands

        return estimands.compute_requested_results(self)

    def effects(self, group: str | None = None) -> pd.DataFrame:
        """Summarize the latent effects of each level of a group, on the link scale.

        Parameters
        ----------
        group : str, optional
            The group's name, as in the summary. The default is the subjects' group.
        """
        from longwise.posterior import estimands

        return estimands.summarize_effects(self, group)

    def curves(self, subjects: Any = None) -> pd.DataFrame:
        """Summarize each outcome's mean at each visit of some subjects, conditional on their effects.

        Parameters
        ----------
        subjects : id or sequence of ids, optional
            The subjects. The default is all of them.
        """
        from longwise.posterior import estimands

        return estimands.summarize_curves(self, subjects)

    def imputations(
        self, count: int = 20, *, units: str | None = None, seed: int | None = None
    ) -> pd.DataFrame:
        """Return multiple imputations of a table of units, with the unlisted units and unobserved counts.

        Parameters
        ----------
        count : int
            The number of imputations. Each uses a different posterior draw.
        units : str, optional
            The name of the table of units. It is required if the model has several.
        seed : int, optional
            The random seed. The default is the fit's.
        """
        from longwise.posterior import estimands

        self.prepared_model.require_complete_data("imputations()")
        return estimands.build_imputations(self, count, units, seed)

    def shrinkage(self, outcome: str | None = None, group: str | None = None) -> ShrinkageResult:
        """Compare a Gaussian outcome's pooled, separate and hierarchical fits.

        Parameters
        ----------
        outcome : str, optional
            The Gaussian outcome. It is required if the model has several.
        group : str, optional
            The group whose levels are fitted separately. The default is the subjects' group.
        """
        from longwise.evaluation.shrinkage.analysis import compute_shrinkage

        self.prepared_model.require_complete_data("shrinkage()")
        return compute_shrinkage(self, outcome, group)

    def shrinkage_plot(self, outcome: str | None = None, group: str | None = None) -> Figure:
        """Plot each subject's shrinkage from its separate fit toward the pooled fit.

        Parameters
        ----------
        outcome : str, optional
            The Gaussian outcome. It is required if the model has several.
        group : str, optional
            The group whose levels are fitted separately. The default is the subjects' group.
        """
        return self.shrinkage(outcome, group).plot()

    def predict(self, data: Any = None, **options: Any) -> pd.DataFrame:
        """Predict the outcomes of new rows, or of the fitted rows.

        Parameters
        ----------
        data : frame or path, optional
            The new rows. The default is the fitted rows.
        **options
            The keywords below.
        units : mapping, optional
            A frame or path with the new rows' units, for each table of units.
        kind : {"mean", "draw"}
            Whether to predict the outcome's mean given the effects (the default) or the outcome itself.
        subjects : {"known", "new", "typical"}
            Whether fitted subjects keep their effects (the default), every subject is new, or every effect is
            0.
        landmark : float or "last", optional
            Condition only on the values up to this time, and on survival until then.
        summary : bool
            Whether to summarize the draws (the default), or to return one row for each draw.
        draws : int
            The number of draws for each prediction. The default is 1000.
        seed : int
            The random seed. The default is 0.

        Returns
        -------
        pandas.DataFrame
            Its `attrs["notices"]` lists the assumptions that were made.
        """
        from longwise.posterior.prediction.pooled import make_prediction

        prediction = make_prediction(self, data, **options)
        table = prediction.build_table()
        table.attrs["notices"] = prediction.warnings
        return table

    def predict_risk(self, data: Any = None, **options: Any) -> DynamicPrediction:
        """Predict subjects' risks and outcomes after a landmark, given their history and survival up to it.

        Parameters
        ----------
        data : frame or path, optional
            The subjects' rows so far. The default is the fitted rows.
        **options
            The keywords below. `horizon` is required.
        horizon : float or sequence of float
            The length of the period after the landmark, in the unit of the events' time.
        landmark : float or "last"
            The time of the prediction. Nothing later is used. The default is each subject's last measurement.
        ids : id or sequence of ids, optional
            The subjects to predict. The default is all of them.
        units, kind, subjects, draws, seed
            As for `predict`.
        """
        from longwise.api.risks import predict_risk

        return predict_risk(self, data, **options)

    def validate_risk(self, data: Any = None, *, progress: bool = True, **options: Any) -> RiskValidation:
        """Estimate the time-dependent AUC, Brier score and calibration of `predict_risk`.

        Parameters
        ----------
        data : frame or path, optional
            Other subjects, with their events. The default is to leave out each fitted subject in turn.
        progress : bool
            Whether to display progress on stderr.
        **options
            The keywords below. `landmark` and `horizon` are required.
        landmark, horizon : float or sequence of float
            As for `predict_risk`. Every combination is scored.
        folds, draws, seed : int
            As for `longwise.compare`.
        groups : int
            The number of risk groups in the calibration table. The default is 5.
        """
        from longwise.api.risks import validate_risk

        return validate_risk(self, data, progress=progress, **options)

    def checks(self, **options: Any) -> PredictiveChecks:
        """Run posterior predictive checks, and measure the sensitivity to the priors.

        Parameters
        ----------
        **options
            The keywords below.
        prior : bool
            Whether to run prior predictive checks instead. The default is false.
        time : str, optional
            The time column. The default is the model's time role.
        arm : str, optional
            The arm column. The default is the model's arm role.
        replicates : int, optional
            The number of replicated data sets. The default is 80 to 400, fewer for larger data.
        seed : int
            The random seed of the replicates. The default is 0.
        """
        from longwise.evaluation.predictive_checks import check_model

        return check_model(self, **options)

    def report(self, *, subjects: bool = False) -> Report:
        """Return the report, with its `tables`, its `methods` text and `figure(name)`.

        Parameters
        ----------
        subjects : bool
            Whether to add each subject's effects and curves, which name participants.
        """
        from longwise.report.document import Report

        return Report(self, subjects=subjects)

    def save_report(
        self,
        folder: str | os.PathLike[str],
        *,
        subjects: bool = False,
        figures: Sequence[str] | str = "svg",
        format: str = "html",
        overwrite: bool = False,
    ) -> None:
        """Write report.html with its tables and figures, and without the data.

        Parameters
        ----------
        folder : path
            The output directory.
        subjects : bool
            Whether to add each subject's effects and curves, which name participants.
        figures : str or sequence of str
            The figure formats: "svg", "pdf" or "png".
        format : {"html", "docx"}
            "docx" adds report.docx, a Word document with the same content.
        overwrite : bool
            Whether to replace earlier results in the directory, or to write among other files.
        """
        save_report(
            self, folder, subjects=subjects, figures=figures, overwrite=overwrite, report_format=format
        )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False, report: bool = True) -> None:
        """Write summary.csv and posterior.nc. Only their owner can read them, since they contain the data.

        Parameters
        ----------
        folder : path
            The output directory.
        overwrite : bool
            Whether to replace earlier results in the directory, or to write among other files.
        report : bool
            Whether to write report.html too, with its tables and figures.
        """
        with lock_output_directory(folder, overwrite=overwrite, resumable=False) as output_directory:
            publish_fit(self, output_directory, report=report)


def _wrap_names(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _tabulate_result(result: DerivedResult, summary: bool) -> pd.DataFrame:
    from longwise.posterior.draw_tables import tabulate_result_draws

    return result.table if summary else tabulate_result_draws(result)


def publish_fit(fit: Fit, output_directory: OutputDirectory, *, report: bool) -> None:
    from longwise.posterior import netcdf

    with output_directory.publish_results() as staging_directory:
        write_csv(fit.summary, staging_directory / SUMMARY_FILE)
        netcdf.write_posterior(fit, staging_directory / POSTERIOR_FILE_NAME)
    if report:
        add_report(fit, output_directory)


def load(path: str | os.PathLike[str]) -> Fit:
    """Load a stored fit.

    Parameters
    ----------
    path : path
        The output directory of a fit, or its posterior.nc.
    """
    from longwise.posterior import netcdf

    return Fit(
        *netcdf.read_posterior(Path(path) / POSTERIOR_FILE_NAME if Path(path).is_dir() else Path(path))
    )
