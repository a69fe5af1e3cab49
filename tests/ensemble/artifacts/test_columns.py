from ensemble.artifacts.columns import read_columns, write_columns
from tasks.data.dataset import load_dataset
from tasks.discovery.layout import Layout
from tasks.discovery.scan import list_samples


def test_other_columns_are_read_back_by_sample_id(write_stripes, tmp_path):
    data = write_stripes(tmp_path / "data", 2)
    (data / "sheet.csv").write_text(
        "path,diagnosis,fold,sample,age\n"
        "blue/p0_0.png,b,0,007,61\nblue/p1_1.png,b,1,=1+1,\nred/p0_0.png,r,0,x,3\nred/p1_1.png,r,1,y,4\n"
    )
    dataset = load_dataset(list_samples(data / "sheet.csv", Layout()), [])
    write_columns(tmp_path, dataset, dataset.description, "train")
    ids = ["blue/p1_1.png", "blue/p0_0.png", "absent.png"]
    assert read_columns(tmp_path, ids) == {"sample": ["=1+1", "007", ""], "age": ["", "61", ""]}
    assert read_columns(tmp_path, ids, "test") == {}
