# The Python library is not on PyPI, so it is never requested by name. Its source is read from the repository
# when this package is installed, which also makes the two versions equal.

BUNDLE_PATH <- "tools/python-source.rds"

# Returns the bytes of each file that pip needs, named by its path relative to `root`.
read_python_source <- function(root) {
  paths <- file.path("src", list.files(file.path(root, "src"), recursive = TRUE))
  paths <- c("pyproject.toml", "README.md", "LICENSE", paths[!grepl("__pycache__", paths, fixed = TRUE)])
  sapply(paths, simplify = FALSE, function(path) {
    readBin(file.path(root, path), "raw", file.size(file.path(root, path)))
  })
}

# Evaluated at installation, in the package's source directory. NULL after a plain `R CMD build`.
bundled_source <- local({
  # remotes::install_local() installs from a copy, and records the original's path.
  roots <- file.path(c(".", read.dcf("DESCRIPTION", "RemoteUrl")), "..")
  roots <- roots[dir.exists(file.path(roots, "src", "longwise"))]
  if (length(roots)) read_python_source(roots[1]) else if (file.exists(BUNDLE_PATH)) readRDS(BUNDLE_PATH)
})

# Writes `files` to the user's cache, once for each distinct content, and returns their directory.
extract_python_source <- function(files) {
  digest <- unname(tools::md5sum(bytes = c(charToRaw(toString(names(files))), unlist(files, use.names = FALSE))))
  directory <- file.path(tools::R_user_dir("longwise", "cache"), digest)
  if (!dir.exists(directory)) {
    staging_directory <- tempfile("staging-", dirname(directory))
    on.exit(unlink(staging_directory, recursive = TRUE))
    for (name in names(files)) {
      path <- file.path(staging_directory, name)
      dir.create(dirname(path), showWarnings = FALSE, recursive = TRUE)
      writeBin(files[[name]], path)
    }
    suppressWarnings(file.rename(staging_directory, directory)) # fails if another process was first
  }
  directory
}

format_file_url <- function(path) {
  path <- enc2utf8(normalizePath(path, winslash = "/"))
  paste0("file:///", utils::URLencode(sub("^/", "", path), repeated = TRUE))
}

# Returns the URL of the commit that remotes or pak recorded in `description`, or NULL.
get_remote_url <- function(description) {
  switch(description$RemoteType %||% "",
    github = sprintf(
      "https://github.com/%s/%s/archive/%s.tar.gz",
      description$RemoteUsername, description$RemoteRepo, description$RemoteSha
    ),
    git2r = ,
    xgit = ,
    git = sprintf("git+%s@%s", description$RemoteUrl, description$RemoteSha)
  )
}

# Returns the requirement that installs the matching Python library, or NULL if its source is unknown.
get_python_requirement <- function() {
  url <- if (is.null(bundled_source)) {
    get_remote_url(utils::packageDescription("longwise"))
  } else {
    format_file_url(extract_python_source(bundled_source))
  }
  if (!is.null(url)) paste("longwise @", url)
}
