"""Labels in two Unicode forms: ü is one code point in NFC, and two in NFD, which macOS uses."""

import pytest

import bayesspec

NFC_LABEL, NFD_LABEL = "Z\u00fcrich", "Zu\u0308rich"
INDEXED_MODEL = "prior p[city] ~ Beta(1, 1)\nlikelihood y ~ Bernoulli(p[city])\n"


@pytest.mark.parametrize(("spec_label", "data_label"), [(NFC_LABEL, NFD_LABEL), (NFD_LABEL, NFC_LABEL)])
def test_label_in_spec_matches_other_unicode_form(spec_label, data_label):
    spec = f"""{INDEXED_MODEL}
        define z = y
        define w = y
        prior there ~ Beta(1, 1)
        prior elsewhere ~ Beta(1, 1)
        prior share ~ Dirichlet([1, 1], labels=["{spec_label}", "Bern"])
        likelihood z ~ Bernoulli(there) if city == "{spec_label}"
        likelihood w ~ Bernoulli(elsewhere) if city != "{spec_label}"
        likelihood city ~ Categorical(share)
        query level = mean(p["{spec_label}"])
        query equal = mean(there)
        query other = mean(elsewhere)
        query category = mean(share[1])
        query next = mean(predictive(y, city="{spec_label}"))
    """
    report = bayesspec.run(spec, data={"city": [data_label, data_label, "Bern"], "y": [1, 1, 0]})
    assert [result.value for result in report.values()] == pytest.approx([3 / 4, 3 / 4, 1 / 3, 3 / 5, 3 / 4])
    assert not report.warnings


@pytest.mark.parametrize(("spec_label", "data_label"), [(NFC_LABEL, NFD_LABEL), (NFD_LABEL, NFC_LABEL)])
def test_listed_label_matches_other_unicode_form(spec_label, data_label):
    spec = f"""{INDEXED_MODEL}
        prior p["{spec_label}"] ~ Beta(5, 1)
        prior rate ~ Gamma(1, rate=1)
        prior share ~ Dirichlet([3, 1], labels=["{data_label}", "Bern"])
        likelihood k ~ Poisson(rate * lookup(home, ["{spec_label}"], [10], 1))
        query levels = mean(p)
        query looked_up = mean(rate)
        query entry = mean(share["{spec_label}"])
    """
    data = {"city": [data_label, "Bern"], "home": [data_label, spec_label], "y": [1, 0], "k": [2, 3]}
    with pytest.raises(bayesspec.SpecError, match="stored in two ways in `home`"):
        bayesspec.run(spec, data=data)
    report = bayesspec.run(spec, data=data | {"home": [data_label, "Bern"]})
    assert {row["group"]["city"]: row["value"] for row in report["levels"].rows} == pytest.approx(
        {data_label: 6 / 7, "Bern": 1 / 3}
    )
    assert [report["looked_up"].value, report["entry"].value] == pytest.approx([6 / 12, 3 / 4])


def test_saved_prior_level_matches_other_unicode_form(tmp_path):
    spec = tmp_path / "next.bayes"
    spec.write_text('prior "saved.yaml"\nlikelihood y ~ Bernoulli(p[city])\nquery m = mean(p)')
    bayesspec.run(INDEXED_MODEL, data={"city": [NFD_LABEL, NFD_LABEL], "y": [1, 1]}, output=tmp_path / "saved.yaml")
    bayesspec.run(spec, data={"city": [NFC_LABEL], "y": [1]}, output=tmp_path / "saved.yaml")
    assert bayesspec.run(spec, data={"city": [NFD_LABEL], "y": [0]})["m"].value == pytest.approx(4 / 6)


FILLER_LABELS = "".join(f', "c{index}"' for index in range(300))
TWO_FORM_PRIORS = {
    "levels": f'prior p[city] ~ Beta(1, 1)\nprior p["{NFC_LABEL}"] ~ Beta(3, 1)\nprior p["{NFD_LABEL}"] ~ Beta(1, 2)',
    "lookup": f'define names = ["{NFC_LABEL}", "{NFD_LABEL}"{FILLER_LABELS}]\n'
    f"prior p[city] ~ Beta(lookup(city, names, [3, 1{', 2' * 300}], 1), lookup(city, names, [1, 2{', 2' * 300}], 1))",
    "sparse": f'prior p[city] ~ Beta(lookup(city, ["{NFC_LABEL}"], [3], 1), lookup(city, ["{NFD_LABEL}"], [2], 1))',
    "groups": f'prior p ~ Beta(lookup(city, ["{NFC_LABEL}", "{NFD_LABEL}"], [3, 1], 1), '
    f'lookup(city, ["{NFD_LABEL}"], [2], 1))',
}


def build_two_form_spec(layout, prior):
    likelihood = "by city\nlikelihood y ~ Bernoulli(p)" if layout == "groups" else "likelihood y ~ Bernoulli(p[city])"
    return f"{prior}\n{likelihood}\nquery m = mean(p)"


@pytest.mark.parametrize("layout", TWO_FORM_PRIORS)
def test_prior_with_two_unicode_forms_keeps_both_levels(layout, tmp_path):
    path = tmp_path / "saved.yaml"
    first = bayesspec.run(build_two_form_spec(layout, TWO_FORM_PRIORS[layout]), {"city": ["B"], "y": [1]}, output=path)
    second = bayesspec.run(build_two_form_spec(layout, f'prior "{path.as_posix()}"'), {"city": ["B"], "y": [0]})
    for report in (first, second):
        actual = {row["group"]["city"]: row["value"] for row in report["m"].rows}
        assert [actual[NFC_LABEL], actual[NFD_LABEL]] == pytest.approx([3 / 4, 1 / 3])


@pytest.mark.parametrize("layout", TWO_FORM_PRIORS)
@pytest.mark.parametrize("label", [NFC_LABEL, NFD_LABEL])
def test_prior_with_two_unicode_forms_refuses_rows_with_that_label(layout, label):
    with pytest.raises(bayesspec.SpecError, match=r"(?s)two Unicode forms.*Merge"):
        bayesspec.run(build_two_form_spec(layout, TWO_FORM_PRIORS[layout]), {"city": [label], "y": [1]})


def test_query_on_prior_with_two_unicode_forms_selects_exact_form():
    queries = f'\nquery nfc = mean(p["{NFC_LABEL}"])\nquery nfd = mean(p["{NFD_LABEL}"])'
    actual = bayesspec.run(
        build_two_form_spec("levels", TWO_FORM_PRIORS["levels"]) + queries, {"city": ["B"], "y": [1]}
    )
    assert [actual["nfc"].value, actual["nfd"].value] == pytest.approx([3 / 4, 1 / 3])


def test_categories_with_two_unicode_forms_are_refused():
    spec = (
        f'prior share ~ Dirichlet([1, 2], labels=["{NFC_LABEL}", "{NFD_LABEL}"])\nlikelihood city ~ Categorical(share)'
    )
    with pytest.raises(bayesspec.SpecError, match=r"(?s)two Unicode forms.*Merge"):
        bayesspec.run(spec, {"city": [NFC_LABEL]})
