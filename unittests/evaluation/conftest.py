import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a family's tiny model, which is written once."""
    from tiny_families import save

    folders = {}

    def folder_of(family):
        if family not in folders:
            folders[family] = save(family, tmp_path_factory.mktemp(family))
        return folders[family]

    return folder_of


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from tiny_families import write_text

    return write_text(tmp_path_factory.mktemp("text") / "text.txt", 4096)
