from tests.jobs import fits
from tests.s3 import s3_bucket, s3_server  # noqa: F401


def test_workers_that_share_no_folder_with_the_api_fit_from_s3(make_stack, s3_bucket, tmp_path):  # noqa: F811
    stack = make_stack("postgres", storage_url=s3_bucket.url, threads=1)
    workers = [stack.start_worker(wait=False, data_dir=tmp_path / name) for name in ("one", "other")]
    stack.start_api()
    for worker in workers:
        stack.wait_for_worker(worker)
    dataset_id = stack.upload(fits.clusters_csv(150_000))["id"]
    alone, shared = (
        stack.submit(fits.request_on(dataset_id, max_iter=5, shards=shards)) for shards in (1, 3)
    )

    assert fits.differences(fits.evidence(stack, alone), fits.evidence(stack, shared)) == []
    assert stack.wait(shared)["result"]["n_rows"] == 150_000
    assert not list(stack.settings.data_dir.rglob("*.parquet"))
