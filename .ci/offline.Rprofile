# R CMD check downloads the indices of CRAN and Bioconductor to find dependency cycles. This gives it empty ones.
local({
  directory <- file.path(tempdir(), "src", "contrib")
  dir.create(directory, showWarnings = FALSE, recursive = TRUE)
  file.create(file.path(directory, "PACKAGES"))
  names <- c("CRAN", "BioCsoft", "BioCann", "BioCexp")
  options(repos = structure(rep(paste0("file://", tempdir()), length(names)), names = names))
})
