"""Files that other programs keep in HDF5 work there afterwards, or the run says why not."""

import os

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import tables
from file_helpers import floats, same

import qtool

# Importing netCDF4 points this at filters that are built for its own copy of HDF5, not for h5py's.
os.environ.pop("HDF5_PLUGIN_PATH", None)

X = floats(6, 4).astype(np.float64)
FAKE = "quantize --dtype int8 --fake"
RANGES = {"valid_range": [-99.1, 99.1], "valid_min": -99.1, "actual_range": [X.min(), X.max()]}


@pytest.fixture
def warned(report):
    """Convert in.h5 to out.h5, and give the warnings as one text."""
    return lambda command: " | ".join(report(command, "in.h5 -o out.h5")["warnings"])


def dataset(attributes, values=X, **options):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("w", data=values, **options).attrs.update(attributes)
        file["plain"] = X


@pytest.mark.parametrize("options", [{}, {"dtype": ">f8", "chunks": (2, 4)}])
def test_markers_and_ranges_are_cast_with_the_values(warned, options):
    numbers = {"_FillValue": [1e20], "missing_value": 1e20, **RANGES}
    dataset({**numbers, "units": "K", "other": 0.1}, fillvalue=1e20, **options)
    assert not warned("cast --dtype f32")
    with h5py.File("out.h5") as file:
        same(file["w"].fillvalue, np.float32(1e20))
        for name, value in numbers.items():
            same(file["w"].attrs[name], np.float32(value))
        assert (file["w"].attrs["units"], file["w"].attrs["other"]) == ("K", 0.1)


@pytest.mark.parametrize(("dtype", "marker"), [("f16", 1e20), ("int8", -9999.0), ("int8", np.nan)])
def test_a_marker_that_the_new_type_cannot_hold(warned, dtype, marker):
    dataset({"_FillValue": marker})
    assert "cannot hold _FillValue" in warned(f"cast --dtype {dtype} --tensor w")


@pytest.mark.parametrize(
    ("command", "values"),
    [
        ("quantize", X),
        (FAKE, X),
        ("cast --dtype bf16", X),
        ("dequantize --scale 2 --tensor w", X.astype(np.int8)),
    ],
)
def test_ranges_that_would_be_wrong_are_left_out(warned, command, values):
    dataset(RANGES, values)
    assert "'w': valid_range, valid_min, actual_range would be wrong" in warned(command)
    with h5py.File("out.h5") as file:
        assert not RANGES.keys() & file["w"].attrs.keys()


def test_a_fill_value_is_not_taken_for_a_code(warned):
    dataset({}, fillvalue=3)
    assert "the fill value would be wrong" in warned("quantize")
    with h5py.File("out.h5") as file:
        assert (file["w"].dtype, file["w"].fillvalue) == (np.uint8, 0)


@pytest.mark.parametrize(
    ("attributes", "fill"),
    [
        ({"_FillValue": -1.0}, None),
        ({"missing_value": [-9999.0, np.nan]}, None),
        ({}, 1e20),
        ({"scale_factor": 0.1}, None),
        ({"add_offset": 273.0}, None),
    ],
)
def test_values_that_mean_something_else_are_left_alone(warned, attributes, fill):
    dataset(attributes | RANGES, fillvalue=fill, dtype=">f8")
    assert "left alone" in warned("quantize --tensor '*'")
    with h5py.File("out.h5") as file:
        same(file["w"][...], X)
        assert file["w"].attrs.keys() == attributes.keys() | RANGES.keys()
        assert (file["w"].fillvalue, file["plain"].dtype) == (fill or 0, np.uint8)


def test_a_marker_is_warned_of_whatever_the_output(report):
    dataset({"_FillValue": -9999.0})
    with h5py.File("in.h5", "r+") as file:
        file["z"] = file["w"]
    for command in ("in.h5 -o out.npz", "in.h5:z -o out.npy", "in.h5 --tensor w"):
        assert "marks missing data" in " ".join(report("quantize", command)["warnings"])


def test_codes_with_a_marker_are_still_dequantized(run):
    dataset({})
    run("quantize in.h5 -o q.h5")
    with h5py.File("q.h5", "r+") as file:
        file["w"].attrs.update(_FillValue=-9999.0, scale_factor=1.0)
    run("dequantize q.h5 -o out.h5")
    with h5py.File("out.h5") as file:
        same(file["w"][...], file["plain"][...])
        assert "_FillValue" not in file["w"].attrs


def test_fake_quantization_keeps_a_marker(warned):
    dataset({"_FillValue": np.nan}, fillvalue=np.nan)
    assert not warned(FAKE)
    with h5py.File("out.h5") as file:
        assert np.isnan([file["w"].attrs["_FillValue"], file["w"].fillvalue]).all()


def netcdf():
    with netCDF4.Dataset("in.h5", "w") as file:
        for name, length in {"time": None, "x": 4, "sides": 2}.items():
            file.createDimension(name, length)
        file.createVariable("time", "f8", "time")[:] = 1.7e9 + np.arange(6)
        file["time"].bounds = "edges"
        file.createVariable("edges", "f8", ("time", "sides"), fill_value=np.nan)[:] = X[:, :2]
        file.createVariable("lat", "f8", ("time", "x"), fill_value=np.nan)[:] = X
        gaps = np.ma.masked_less(X, -5)
        file.createVariable("marked", "f8", ("time", "x"), fill_value=-9999, zlib=True)[:] = gaps
        file.createVariable("unmarked", "f8", ("time", "x"))[:] = gaps
        full = file.createGroup("g").createVariable("full", "f8", ("time", "x"), fill_value=np.nan)
        full[:], full.coordinates = X, "lat"
        file.createVariable("names", str, "x", fill_value="?")[:3] = np.array(list("abc"), object)
        file.createVariable("counts", "i2", "x")[:2] = 7
        pair = file.createCompoundType(np.dtype([("a", "i4"), ("b", "f4")]), "pair")
        file.createVariable("pairs", pair, "x")[:] = np.ones(4, pair.dtype)
    return gaps


def test_netcdf_keeps_its_coordinates_and_gaps(warned):
    netcdf()
    assert "left alone" in warned(FAKE)
    with netCDF4.Dataset("in.h5") as before, netCDF4.Dataset("out.h5") as after:
        assert list(after.variables) == list(before.variables)
        for name, old in before.variables.items():
            assert after[name].dimensions == old.dimensions
            assert after[name][:].tolist() == old[:].tolist()
        assert 0 < abs(after["g/full"][:] - X).max() < 0.2


def test_netcdf_finds_the_same_gaps_after_a_cast(warned):
    gaps = netcdf()
    warned("cast --dtype f32")
    with netCDF4.Dataset("out.h5") as file:
        for name in ("marked", "unmarked"):
            assert (file[name].dtype, file[name][:].tolist()) == (np.float32, gaps.tolist())


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("cast --dtype f16", "NetCDF cannot read float16"),
        ("cast --dtype bf16", "NetCDF cannot read bfloat16"),
        ("quantize", "NetCDF reads the codes of 'g/full' without scaling"),
        ("quantize --dtype int4", "flat bytes"),
        ("cast --dtype int32 --tensor counts", "NetCDF marks gaps in int32 otherwise"),
    ],
)
def test_what_netcdf_cannot_read(warned, command, warning):
    netcdf()
    assert warning in warned(command)


def test_a_pytables_query_finds_the_same_rows(warned):
    rows = np.rec.fromarrays([np.arange(20_000) / 7], names="x")
    with tables.open_file("in.h5", "w") as file:
        file.create_table("/", "t", rows).cols.x.create_csindex(_blocksizes=(4000, 2000, 1000, 100))
        file.create_earray("/", "w", obj=X, filters=tables.Filters(5, "blosc"))
        file.create_array("/", "flags", X > 0)
    assert "PyTables needs its indexes" in warned(FAKE)
    with tables.open_file("out.h5") as file:
        assert file.root.t.cols.x.is_indexed
        same(file.root.t.read_where("(x >= 100) & (x < 110)")["x"], rows["x"][700:770])
        same(file.root.flags[:], X > 0)
        assert 0 < abs(file.root.w[:] - X).max() < 0.2
    assert "PyTables reads the codes" in warned("quantize")
    assert "'flags': PyTables keeps booleans" in warned("cast --dtype f32 --tensor '*'")


def test_pandas_keeps_its_labels(warned):
    frame = pd.DataFrame(X, index=np.arange(6) / 7, columns=np.arange(4) / 3)
    table = pd.DataFrame({"x": np.arange(100) / 7})
    dates = pd.Series(pd.date_range("2020-01-01", periods=3))
    with pd.HDFStore("in.h5", "w") as store:
        store.put("fixed", frame, track_times=False)
        store.put("empty", pd.Series([], dtype=float), track_times=False)
        store.put("table", table, format="table", data_columns=True, track_times=False)
        store.put("dates", dates, track_times=False)
    warned("cast --dtype f32 --tensor '*'")
    with pd.HDFStore("out.h5", "r") as store:
        pd.testing.assert_frame_equal(store["fixed"], frame.astype("f4"), check_exact=True)
        pd.testing.assert_frame_equal(store.select("table", "x >= 10"), table[70:])
        assert store["empty"].empty
        pd.testing.assert_series_equal(store["dates"], dates)


def matlab():
    """The layout that `save -v7.3` writes."""
    arrays = {"w": (X, "double"), "text": (np.uint16([[104], [105]]), "char")}
    arrays |= {"none": (np.uint64([0, 0]), "double"), "#refs#/a": (X, "double")}
    arrays |= {"#subsystem#/MCOS": (np.uint8([1]), "FileWrapper__")}  # there are objects
    with h5py.File("in.h5", "w", userblock_size=512) as file:
        for name, (values, kind) in arrays.items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(kind)
        file["none"].attrs["MATLAB_empty"] = np.uint8(1)
        file.update({"s/data": X[0], "s/ir": np.uint64([0, 1, 2, 3]), "s/jc": np.uint64([0, 4])})
        file["s"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(4))


@pytest.mark.parametrize(
    ("command", "kind", "warning"),
    [
        ("cast --dtype f32", b"single", "left alone"),
        ("cast --dtype int16", b"int16", "left alone"),
        ("cast --dtype f16", None, "MATLAB cannot read float16"),
        ("quantize", b"uint8", "MATLAB reads the codes"),
    ],
)
def test_matlab_classes_follow_the_type(warned, command, kind, warning):
    matlab()
    assert warning in warned(f"{command} --tensor '*'")
    with h5py.File("in.h5") as before, h5py.File("out.h5") as after:
        assert after["w"].attrs.get("MATLAB_class") == kind
        for name in ("text", "none", "s/data", "s/ir", "#refs#/a"):
            same(after[name][...], before[name][...])


def test_pytables_booleans_are_read_wherever_they_stand(run):
    for name, flags in (("in.h5", X > 0), ("other.h5", X < 0)):
        with tables.open_file(name, "w") as file:
            file.create_array("/", "w", X).attrs.missing_value = np.True_
            file.create_carray("/", "packed", obj=X > 0, filters=tables.Filters(3))
            file.create_table("/", "t", np.rec.fromarrays([X[:, 0], flags[:, 0]], names="x,flag"))
    same(qtool.load("in.h5:packed").data, (X > 0).astype(np.uint8))
    run("cast in.h5 --dtype float32 -o out.h5")
    with tables.open_file("out.h5") as file:
        same(file.root.packed[:], X > 0)
        same(file.root.t[:]["flag"], X[:, 0] > 0)
    run("compare in.h5 out.h5")
    run("compare in.h5 other.h5", status=1)
