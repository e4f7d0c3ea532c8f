"""Parameter values and baseline counts of the Healthy Living Project's trial.

Those marked with a table number are from the supplement of Zhu & Weiss (2013). The others are not published
there, and were chosen for this example. Each sequence of six values follows the order of `OUTCOMES`.
"""

OUTCOMES = (
    "partners_pos",
    "partners_neg",
    "protected[pos]",
    "unprotected[pos]",
    "protected[neg]",
    "unprotected[neg]",
)

# Table 2: subjects in the control and the treatment arm.
ARMS = {"control": 469, "treatment": 467}
BASELINE = {
    "site": {
        "LosAngeles": (170, 163),
        "Milwaukee": (44, 43),
        "NewYork": (118, 127),
        "SanFrancisco": (137, 134),
    },
    "risk": {"MSM": (278, 256), "IDU": (50, 57), "FEM": (93, 103), "HTM": (48, 51)},
    "education": {
        "LessThanHS": (97, 88),
        "HighSchool": (99, 126),
        "SomeCollege": (183, 176),
        "College": (90, 77),
    },
    "race": {"White": (157, 143), "Black": (190, 231), "Hispanic": (82, 61), "Other": (40, 32)},
}
AGE_MEAN_AND_SD = ((40.11, 7.68), (39.57, 7.15))

# Table 3: treatment over control at each follow-up, relative to baseline.
TREATMENT_RATIOS = (
    (1.04, 0.92, 0.78, 1.08, 0.90, 1.16),
    (1.10, 0.87, 0.74, 1.05, 1.19, 1.21),
    (1.14, 0.90, 0.84, 1.16, 1.39, 0.99),
    (1.31, 0.92, 1.29, 0.73, 1.30, 0.87),
    (0.89, 0.86, 1.64, 1.13, 1.19, 1.11),
)

# Table 4, which has one row for both middle levels of education.
LEVEL_RATIOS = {
    ("site", "Milwaukee"): (0.34, 1.08, 0.68, 1.29, 1.07, 1.07),
    ("site", "NewYork"): (1.10, 0.95, 1.34, 0.94, 1.72, 0.95),
    ("site", "SanFrancisco"): (1.15, 1.50, 0.78, 0.85, 0.93, 0.88),
    ("risk", "FEM"): (0.14, 0.69, 2.06, 1.98, 1.70, 1.88),
    ("risk", "HTM"): (0.36, 0.58, 3.35, 1.12, 2.39, 1.29),
    ("risk", "IDU"): (1.21, 0.60, 0.50, 1.65, 0.51, 1.66),
    ("education", "HighSchool"): (0.92, 1.09, 1.43, 1.00, 1.05, 0.88),
    ("education", "SomeCollege"): (0.92, 1.09, 1.43, 1.00, 1.05, 0.88),
    ("education", "College"): (1.34, 1.95, 0.75, 0.98, 0.76, 0.84),
    ("race", "Black"): (0.96, 0.83, 2.70, 0.83, 1.26, 1.05),
    ("race", "Hispanic"): (0.83, 1.36, 3.37, 0.87, 1.90, 0.78),
    ("race", "Other"): (0.77, 0.86, 1.70, 1.05, 1.37, 0.94),
}
INDICATOR_RATIOS = {
    "over40": (0.89, 0.84, 1.07, 0.99, 0.96, 0.79),
    "working": (1.22, 1.13, 1.09, 1.14, 0.99, 1.15),
    "drugs_ever": (1.31, 0.95, 0.94, 0.92, 0.90, 1.18),
    "drugs_recent": (1.09, 0.98, 0.82, 1.13, 0.95, 1.41),
}
MAIN_PARTNER_RATIO = 3.70

# Table 5: the upper triangles of L and of D ("same partner" less "different partners"), and A.
VISIT_COVARIANCE = (
    (2.05, 0.11, -0.38, -0.47, -0.14, 0.06),
    (1.68, -0.13, -0.22, -0.61, -0.60),
    (5.09, -1.17, 2.08, -0.82),
    (1.84, -0.35, 0.98),
    (2.84, -0.46),
    (2.46,),
)
PARTNER_COVARIANCE = ((1.62, -0.27), (1.61,))
AUTOCORRELATIONS = (0.77, 0.72, 0.64, 0.67, 0.75, 0.67)

INTERCEPTS = (-0.6, 0.0, -2.3, 0.0, -1.0, -1.1)
TRENDS_PER_VISIT = (-0.08, -0.12, 0.0, -0.08, 0.0, -0.15)
DROPOUT_PER_VISIT = 0.04
MISSED_VISIT = 0.08
WORKING = 0.37
DRUGS_EVER = 0.70
DRUGS_RECENT_IF_EVER = 0.15
FIRST_PARTNER_IS_MAIN = 0.5
