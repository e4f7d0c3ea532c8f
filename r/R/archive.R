# Stores a fit as bytes in its state when R first serializes it. Doing so computes all of its latent effects.

# Before R serializes an environment, it reads the variable `.__NAMESPACE__.` to test whether that is a namespace.
# An active binding of that name therefore runs `callback`, which must return no environment, before the contents
# of `environment` are written.
add_serialization_callback <- function(environment, callback) {
  makeActiveBinding(".__NAMESPACE__.", callback, environment)
}

# R does not document that order of events, so this tests it.
supports_serialization_callback <- function() {
  probe <- list2env(list(is_called = FALSE), parent = emptyenv())
  add_serialization_callback(probe, function() probe$is_called <- TRUE)
  get("is_called", unserialize(serialize(probe, NULL)))
}

defer_archive <- function(state) {
  state$archive <- NULL
  # This closure is saved with the fit. A restored fit has its archive, so it calls no function of a later release.
  store_archive <- function() {
    if (is.null(state$archive)) state$archive <- read_reply(get_bridge()$archive_fit(state$handle))$value
    NULL
  }
  if (supports_serialization_callback()) add_serialization_callback(state, store_archive) else store_archive()
}
