test_that("each type of column returns from Python unchanged, with its NA", {
  frame <- data.frame(
    integer = c(1L, NA, -5L),
    double = c(0.1, NA, Inf),
    logical = c(TRUE, NA, FALSE),
    text = c("Z\u00fcrich", NA, "\u6771\u4eac"),
    factor = factor(c("low", NA, "high"), c("low", "unused", "high")),
    ordered = ordered(c("b", "a", NA), c("b", "a")),
    date = as.Date(c("2020-02-29", NA, "1912-06-23")),
    time = as.POSIXct(c("2021-03-28 03:30:00", NA, "2021-01-01 00:00:01"), tz = "Europe/Berlin"),
    duration = as.difftime(c(90, NA, -1.5), units = "secs")
  )
  names(frame)[4] <- "r\u00e9gion"
  expect_identical(round_trip(frame), frame)
  expect_identical(round_trip(frame[1, ]), frame[1, ])
  expect_identical(round_trip(frame[0, 1:6]), frame[0, 1:6])
  expect_identical(round_trip(tibble::as_tibble(frame)), frame)
})

test_that("text in other encodings becomes UTF-8", {
  text <- c(iconv("Z\u00fcrich", "UTF-8", "latin1"), "Z\u00fcrich")
  expect_identical(round_trip(data.frame(text))$text, rep("Z\u00fcrich", 2))
})

test_that("durations keep their length, and long integers their digits", {
  frame <- data.frame(weeks = as.difftime(2, units = "weeks"), id = bit64::as.integer64("9007199254740993"))
  expect_identical(as.list(round_trip(frame)), list(weeks = as.difftime(1209600, units = "secs"), id = "9007199254740993"))
})

test_that("every kind of NA is a missing value", {
  trial <- make_trial()
  trial$x[1:4] <- c(NA, NaN, haven::tagged_na("a"), haven::tagged_na("z"))
  trial$failures[5] <- NA_integer_
  trial$flag <- replace(trial$count > 2, 6:7, NA)
  trial$site <- replace(rep_len(c("north", "south", "east"), 160), 8:10, NA_character_)
  trial$score <- haven::labelled_spss(rep_len(c(1:6, 99, -2), 160), c(Refused = 99), na_values = 99, na_range = c(-9, -1))
  covariates <- check_model(count ~ x + failures + flag + site + score + (1 | id), trial, poisson)$covariates
  expect_equal(as.integer(covariates$missing), c(4, 1, 2, 3, 40))
})

test_that("factors keep their order, and numerals in text are categories as in R", {
  trial <- make_trial()
  trial$dose <- factor(rep_len(c("high", "low", "none"), 160), c("none", "low", "high", "unused"))
  trial$visit <- factor(trial$week, 3:0)
  trial$site <- as.character(rep_len(c(10, 2, 1), 160))
  expect_equal(get_terms(y ~ dose + (1 | id), trial), "Intercept, dose[low], dose[high]")
  expect_equal(get_terms(y ~ visit + (1 | id), trial), "Intercept, visit[0], visit[1], visit[2]")
  expect_equal(get_terms(y ~ site + (1 | id), trial), "Intercept, site[2], site[10]")
  trial$dose <- addNA(factor(trial$dose, c("none", "low")))
  expect_equal(get_terms(y ~ dose + (1 | id), trial), "Intercept, dose[low], dose[<NA>]")
})

test_that("the first level of a binary outcome is the failure, as in glm", {
  trial <- make_trial()
  trial$status <- factor(ifelse(trial$count > 4, "case", "control"), c("control", "case"))
  expect_equal(as.numeric(check_model(status ~ week, trial, binomial)$outcomes$mean), mean(trial$count > 4), tolerance = 1e-4)
})

test_that("a binary outcome whose first level denotes success is refused, unless it has a recode", {
  trial <- make_trial()
  for (labels in list(c("Yes", "No"), c("TRUE", "FALSE"), c("1", "0"))) {
    trial$status <- factor(trial$count > 4, c(TRUE, FALSE), labels)
    expect_error(check_model(status ~ week, trial, binomial), "relevel", class = "longwise_data_error")
  }
  levels(trial$status) <- c("Yes", "No")
  outcomes <- check_model(status ~ week, trial, binomial, recode = list(status = c(Yes = 0, No = 1)))$outcomes
  expect_equal(as.numeric(outcomes$mean), mean(trial$count <= 4), tolerance = 1e-4)
})

test_that("a factor of visits has the same reference in a data frame and in an .rds file", {
  trial <- make_trial()
  trial$visit <- relevel(factor(paste("Week", trial$week)), "Week 2")
  path <- withr::local_tempfile(fileext = ".rds")
  saveRDS(trial, path)
  for (data in list(trial, path)) {
    expect_equal(get_terms(y ~ visit + (1 | id), data), "Intercept, visit[Week 0], visit[Week 1], visit[Week 3]")
  }
})

test_that("value labels become levels in the order of their codes", {
  trial <- make_trial()
  codes <- replace(rep_len(c(3, 1, 2), 160), 1, haven::tagged_na("r"))
  trial$dose <- haven::labelled(codes, c(High = 3, None = 1, Low = 2, Refused = haven::tagged_na("r")))
  trial$sex <- haven::labelled(rep_len(c("m", "f"), 160), c(Female = "f", Male = "m"))
  expect_equal(get_terms(y ~ dose + sex + (1 | id), trial), "Intercept, dose[Low], dose[High], sex[Male]")
})

test_that("an ordered factor gives an ordinal outcome its levels", {
  trial <- make_trial()
  trial$grade <- ordered(rep_len(c("severe", "none", "mild"), 160), c("none", "mild", "severe"))
  design <- get_handle(check_model(grade ~ week + (1 | id), trial, "ordinal"))$target$`_design`
  expect_equal(unlist(design$responses[[1]]$family$levels), c("none", "mild", "severe"))
})

test_that("a column that Python cannot read matters only if the model uses it", {
  trial <- make_trial()
  trial$notes <- as.list(trial$id)
  trial$basis <- poly(trial$week, 2)
  trial$scaled <- scale(trial$x)
  expect_equal(get_terms(y ~ scaled + (1 | id), trial), "Intercept, scaled")
  expect_error(check_model(y ~ notes + (1 | id), trial), "column 'notes'.*class list", class = "longwise_data_error")
  expect_error(check_model(y ~ basis + (1 | id), trial), "column 'basis'", class = "longwise_data_error")
})

test_that("an error counts rows from 1", {
  trial <- make_trial()
  trial$count[5] <- -1L
  expect_error(check_model(count ~ week + (1 | id), trial, poisson), "row 5 of the data", class = "longwise_data_error")
})
