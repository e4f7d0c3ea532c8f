test_that("errors are classed conditions without a traceback", {
  error <- expect_error(longwise(y ~ weak + (1 | id), make_trial()), "Did you mean 'week'", class = "longwise_error")
  expect_no_match(conditionMessage(error), "Traceback|py_last_error|longwise.errors")
  expect_error(longwise(y ~ week, make_trial(), seed = 1.5), "whole number", class = "longwise_model_error")
  expect_error(longwise(y ~ week, make_trial(), priors = list(a = "x", "y")), "priors: each", class = "longwise_model_error")
  expect_error(load_fit(tempfile()), class = "longwise_store_error")
  expect_error(curves(sleep_fit, subject = 1), "subjects", class = "longwise_model_error")
  expect_error(predict(sleep_fit, re.form = NA), "no argument 're.form'", class = "longwise_model_error")
  expect_error(longwise(formula = y ~ x, as.matrix(make_trial())), "must be a data frame", class = "longwise_data_error")
  expect_error(sleep_fit$quantiy, "Did you mean 'quantity'", class = "longwise_model_error")
  expect_error(quantity(make_trial()), "Expected a fit", class = "longwise_model_error")
})

test_that("an unconverged fit is returned with a classed warning", {
  expect_warning(
    fit <- longwise(y ~ week + (1 | id), make_trial(), seed = 3e9, chains = 2, draws = 20, threads = 1, progress = FALSE),
    "NOT CONVERGED",
    class = "longwise_convergence_warning"
  )
  expect_false(fit$converged)
})

test_that("a fit survives saveRDS into a new process", {
  path <- withr::local_tempfile(fileext = ".rds")
  saveRDS(sleep_fit, path)
  actual <- callr::r(args = list(path), function(path) {
    fit <- readRDS(path) # the package is not loaded yet
    list(summary(fit), reticulate::py_available(), stats::predict(fit), nlme::ranef(fit))
  })
  expect_identical(actual, list(summary(sleep_fit), FALSE, predict(sleep_fit), ranef(sleep_fit)))
})

test_that("a fit is archived only when it is serialized, by any function", {
  path <- withr::local_tempfile()
  copy_functions <- list(
    function(fit) readRDS({saveRDS(list(fit), path); path})[[1]],
    function(fit) get(load({save(fit, file = path); path})),
    function(fit) unserialize(serialize(unserialize(serialize(fit, NULL)), NULL))
  )
  for (copy_fit in copy_functions) {
    fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy, seed = 1, threads = 1, progress = FALSE)
    summary(fit, level = 0.9)
    expect_null(attr(fit, "state")$archive)
    expect_identical(ranef(copy_fit(fit)), ranef(sleep_fit))
  }
})

test_that("progress shows, an interrupt stops the fit, and the session goes on", {
  skip_on_os("windows") # processx cannot interrupt a process that has no console
  process <- callr::r_bg(function() {
    fit_sleep <- function(...) longwise::longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy, seed = 1, ...)
    outcome <- tryCatch(fit_sleep(draws = 100000, threads = 2), interrupt = function(condition) "interrupted")
    list(outcome, summary(fit_sleep(threads = 1, progress = FALSE)))
  })
  withr::defer(process$kill())
  output <- ""
  while (process$is_alive() && !grepl("left", output)) {
    process$poll_io(1000)
    output <- paste0(output, process$read_error())
  }
  expect_match(output, "about .* left")
  process$interrupt()
  process$wait()
  expect_identical(process$get_result(), list("interrupted", summary(sleep_fit)))
})

test_that("a library of another version is refused", {
  local_mocked_bindings(get_package_version = function() "0.0.1", get_python_requirement = function() "longwise @ file:///a")
  expect_error(check_python_library(), "needs the Python library longwise 0.0.1", class = "longwise_setup_error")
})

test_that("the library is requested by its source, never by its name alone", {
  withr::local_envvar(R_USER_CACHE_DIR = file.path(withr::local_tempdir(), "a b"))
  local_mocked_bindings(bundled_source = list("src/a.py" = charToRaw("pass\n")))
  expect_match(get_python_requirement(), "^longwise @ file:///.*a%20b")
  expect_equal(readLines(file.path(extract_python_source(bundled_source), "src/a.py")), "pass")
  description <- list(RemoteType = "xgit", RemoteUrl = "file:///clone", RemoteSha = "abc")
  expect_equal(get_remote_url(description), "git+file:///clone@abc")
  expect_null(get_remote_url(list()))
})
