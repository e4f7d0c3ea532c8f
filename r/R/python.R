# Starts Python, calls the module longwise.rbridge, and signals its warnings and errors as R conditions.

PYTHON_VERSION <- "3.14"
CONDITION_CLASSES <- c(
  ModelError = "longwise_model_error",
  DataError = "longwise_data_error",
  LimitError = "longwise_limit_error",
  StoreError = "longwise_store_error",
  PythonError = "longwise_python_error",
  SetupError = "longwise_setup_error",
  ConvergenceWarning = "longwise_convergence_warning"
)

session <- new.env(parent = emptyenv())

.onLoad <- function(libname, pkgname) {
  # Declared at load time, since another package may start Python before our first call.
  if (!reticulate::py_available()) reticulate::py_require(python_version = paste0("==", PYTHON_VERSION, ".*"))
}

get_condition_class <- function(python_class) {
  unname(CONDITION_CLASSES[names(CONDITION_CLASSES) == python_class])
}

signal_error <- function(python_class, ..., traceback = NULL) {
  classes <- c(get_condition_class(python_class), "longwise_error")
  stop(errorCondition(paste0(...), traceback = traceback, class = classes))
}

get_bridge <- function() {
  if (is.null(session$bridge)) {
    start_python()
    check_python_library()
    session$bridge <- reticulate::import("longwise.rbridge.calls")
  }
  session$bridge
}

# Returns the environment variables with which Python starts.
get_startup_variables <- function() {
  python_path <- c(system.file("startup", package = "longwise"), setdiff(Sys.getenv("PYTHONPATH"), ""))
  c(
    RETICULATE_CHECK_REQUIRED_PACKAGES = "false", # check_python_library() does that without running pip
    # Unless a Python was chosen explicitly, reticulate would prefer any environment that it finds to its own.
    RETICULATE_USE_MANAGED_VENV = if (!nzchar(Sys.getenv("VIRTUAL_ENV"))) Sys.getenv("RETICULATE_USE_MANAGED_VENV", "yes"),
    PYTHONPATH = if (Sys.info()[["sysname"]] == "Linux") paste(python_path, collapse = ":")
  )
}

start_python <- function() {
  is_running <- reticulate::py_available()
  if (is_running && !isTRUE(reticulate::py_config()$ephemeral)) {
    return()
  }
  withr::local_envvar(get_startup_variables())
  tryCatch(
    {
      if (Sys.getenv("RETICULATE_PYTHON") %in% c("", "managed")) reticulate::py_require(get_python_requirement())
      reticulate::py_config()
    },
    error = function(error) {
      signal_error(
        "SetupError", "Python ", PYTHON_VERSION, " could not be set up: ", conditionMessage(error),
        "\nTo use a Python of your own, see ?`longwise-package`."
      )
    }
  )
}

get_package_version <- function() unname(getNamespaceVersion("longwise"))

check_python_library <- function() {
  expected <- get_package_version()
  actual <- tryCatch(reticulate::import("importlib.metadata")$version("longwise"), error = function(error) NULL)
  if (identical(actual, expected)) {
    return()
  }
  python <- reticulate::py_exe()
  requirement <- get_python_requirement()
  signal_error(
    "SetupError", "This R package needs the Python library longwise ", expected, ", but ", python, " has ",
    if (is.null(actual)) "none" else paste("version", actual), ".\n",
    if (is.null(requirement)) {
      "Run pip install in a clone of the longwise repository, or install this package again with `R CMD INSTALL r`."
    } else {
      paste0(
        "To have one set up, restart R and first run Sys.setenv(RETICULATE_PYTHON = \"managed\"). Or install it:\n  ",
        shQuote(python), " -m pip install ", shQuote(requirement)
      )
    }
  )
}

read_reply <- function(reply) {
  for (record in reply$warnings) {
    warning(warningCondition(record$message, class = c(get_condition_class(record$class), "longwise_warning")))
  }
  if (!is.null(reply$error)) {
    signal_error(reply$error$class, reply$error$message, traceback = reply$error$traceback)
  }
  reply$result
}

# Returns the positional arguments and the keywords in `arguments`, each encoded.
encode_arguments <- function(arguments) {
  is_named <- nzchar(names(arguments) %||% character(length(arguments)))
  list(encode_sequence(arguments[!is_named]), encode_mapping(arguments[is_named]))
}

# Calls the Python function `name`, such as "longwise:fit", with a list of `arguments`.
call_function <- function(name, arguments) {
  encoded <- encode_arguments(arguments)
  decode_value(read_reply(get_bridge()$call_function(name, encoded[[1]], encoded[[2]])))
}

# Calls the method `name` of the Python object behind `object`. A figure is drawn, and returned invisibly.
call_method <- function(object, name, arguments) {
  handle <- get_handle(object)
  encoded <- encode_arguments(lapply(arguments, add_totals, attr(object, "totals")))
  result <- decode_value(read_reply(get_bridge()$call_method(handle, name, encoded[[1]], encoded[[2]])))
  if (inherits(result, "longwise_figure")) print(result) else if (is.null(result)) invisible() else result
}

# Returns the Python object behind a fit, a result or a figure. After readRDS, a fit is rebuilt from its archive.
get_handle <- function(object) {
  state <- attr(object, "state")
  if (!is.environment(state)) {
    signal_error("ModelError", "Expected a fit from longwise(), not an object of class ", class(object)[1], ".")
  }
  if (reticulate::py_is_null_xptr(state$handle)) {
    if (is.null(state$archive)) {
      signal_error("StoreError", "This result was restored with its tables only. Compute it again to draw figures.")
    }
    state$handle <- read_reply(get_bridge()$restore_fit(state$archive))$value
  }
  state$handle
}
