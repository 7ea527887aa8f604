"""Properties of result file names."""

from hypothesis import given
from hypothesis import strategies as st

from mapsam_runtime.results.naming import OutputLocation, ResultName, make_name_key, make_stem
from mapsam_runtime.results.outputs import ALL_SUFFIXES, RECORD_SUFFIX
from mapsam_runtime.sheets.source import MAX_PAGES

sheet_names = st.builds(
    lambda text, repeat_count: f"{text * repeat_count}.tif",
    st.text("a.ü地\n\udcfc", min_size=1, max_size=8),
    st.integers(1, 40),
)
features = st.text("ab", min_size=1, max_size=60)
discriminators = st.none() | st.integers()


@given(sheet_names, features, discriminators, st.integers(1, MAX_PAGES))
def test_result_name_fits_length_limit_and_round_trips(sheet_name, feature, discriminator, page):
    location = OutputLocation("box", make_stem(sheet_name, feature, discriminator))
    expected = ResultName(location, feature, page)
    assert all(len(f"{expected.prefix}.{suffix}".encode()) <= 255 for suffix in ALL_SUFFIXES)
    assert ResultName.from_record_file_name("box", f"{expected.prefix}.{RECORD_SUFFIX}") == expected


@given(sheet_names, features, discriminators)
def test_name_key_is_equal_for_sheet_name_and_stem(sheet_name, feature, discriminator):
    assert make_name_key(make_stem(sheet_name, feature, discriminator)) == make_name_key(sheet_name)


@given(sheet_names, features)
def test_make_stem_is_unique_after_truncation(sheet_name, feature):
    assert make_stem(f"{sheet_name}1", feature) != make_stem(f"{sheet_name}2", feature)
