#' Bayesian multilevel, multivariate longitudinal models
#'
#' A client of the Python library longwise, which does all the computation. Start with [longwise()].
#'
#' @section Python:
#' The first call sets up Python 3.14 and the library that was installed with this package, through
#' [reticulate::py_require()]. That needs the internet once, and takes a minute or two.
#'
#' To use a Python of your own instead, run `pip install .` in a clone of the repository at this package's version.
#' Then, before the first call, set the environment variable `RETICULATE_PYTHON` to that Python, or call
#' [reticulate::use_python()], [reticulate::use_virtualenv()] or [reticulate::use_condaenv()].
#'
#' @section Arguments:
#' Arguments in `...` are the Python function's keywords, which the manual in the repository's `docs` directory
#' describes. A named list or vector is a table of keys, and an unnamed one is a list. Where a key takes a formula's
#' right side or a condition, give text or a one-sided formula: `zero = ~ arm`, `where = ~ week > 0`.
#'
#' @section Conditions:
#' Every error has the class `longwise_error`, and one of `longwise_model_error`, `longwise_data_error`,
#' `longwise_limit_error`, `longwise_store_error` and `longwise_setup_error`. An unexpected failure in Python is a
#' `longwise_python_error`, whose element `traceback` belongs in a bug report. Every warning has the class
#' `longwise_warning`. A fit that has not converged is returned with a `longwise_convergence_warning`.
"_PACKAGE"
