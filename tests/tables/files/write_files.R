# Writes this directory's R files. Run it from this directory; it needs only base R.
visits <- data.frame(
  id = 4:1,
  count = c(1L, NA, 3L, 4L),
  score = c(0.5, NaN, NA, 2),
  flag = c(TRUE, NA, FALSE, TRUE),
  site = c("Z\u00fcrich", NA, iconv("Z\u00fcrich", "UTF-8", "latin1"), "Bern"),
  arm = factor(c("placebo", "drug", NA, "drug"), c("placebo", "unused", "drug")),
  grade = ordered(c("mild", "severe", "none", NA), c("none", "mild", "severe")),
  explicit_na = addNA(factor(c("b", NA, "a", "b"))),
  dose = as.character(c(0.1 + 0.2, NA, 1e5, 2)),
  date = as.Date(c("1969-12-31", NA, "2020-02-29", "2020-03-01")),
  time = as.POSIXct(c("2020-03-28 23:30", NA, "2020-03-29 23:30", "2020-03-30 00:00"), tz = "Europe/Berlin"),
  elapsed = as.difftime(c(90, NA, 0, 1560), units = "mins")
)
# The attributes that haven, bit64 and tibble set.
labelled <- c("haven_labelled", "vctrs_vctr", "double")
visits$sex <- structure(c(2, 1, NA, 2), labels = c(male = 1, female = 2, refused = NA), class = labelled)
visits$pain <- structure(
  c(3, 99, -8, 5), labels = c(unknown = 99), na_values = 99, na_range = c(-9, -1),
  class = c("haven_labelled_spss", labelled)
)
visits$long <- structure(c(5e-324, -0, 0, 1e-323), class = "integer64")
visits$scaled <- scale(c(1, 2, 3, NA))
visits$matrix <- matrix(1:8, 4)
visits$list <- list(1, 2, 3, 4)
class(visits) <- c("tbl_df", "tbl", "data.frame")
saveRDS(visits, "visits.rds")
saveRDS(visits, "visits-version-2.rds", version = 2, compress = "bzip2")

baseline <- data.frame(age = c(30, 40), row.names = c("a", "b"))
study <- list(sites = data.frame(size = 7))
model <- lm(dist ~ speed, cars[1:4, ])
callback <- function() stop("never evaluated")
save(visits, baseline, study, model, callback, file = "workspace.RData", compress = "xz")
save(baseline, model, file = "baseline.rda")
saveRDS(1:2e9, "sequence.rds")
