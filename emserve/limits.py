"""What one request may ask for. Each limit is a setting: `max_columns` is EMSERVE_MAX_COLUMNS."""

from pydantic import PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from emserve.errors import EmserveError, TooLarge

MIB = 2**20
GIB = 2**30


class Limits(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EMSERVE_", frozen=True)

    max_upload_bytes: PositiveInt = 20 * GIB
    max_whole_file_bytes: PositiveInt = 64 * MIB
    max_json_bytes: PositiveInt = 64 * MIB
    max_json_depth: PositiveInt = 32
    max_json_values: PositiveInt = 2_000_000
    max_columns: PositiveInt = 5_000
    max_levels: PositiveInt = 10_000
    max_components: PositiveInt = 500
    max_candidates: PositiveInt = 1_000
    max_starts: PositiveInt = 10_000
    max_iterations: PositiveInt = 1_000_000
    max_replicates: PositiveInt = 10_000
    max_sequence_rows: PositiveInt = 10_000_000
    max_scoring_bytes: PositiveInt = 640 * MIB
    max_reply_rows: PositiveInt = 100_000
    max_reply_cells: PositiveInt = 10_000_000
    max_reply_bytes: PositiveInt = 256 * MIB
    max_queued_fits: PositiveInt = 1_000
    max_fit_bytes: PositiveInt = 8 * GIB
    max_fit_seconds: PositiveInt = 7 * 86_400

    def enforce(
        self, limit: str, value: float, subject: str, hint: str, error: type[EmserveError] = TooLarge
    ) -> None:
        """Refuse a `value` above the named limit. `subject` says what was counted: "The number of columns"."""
        allowed = getattr(self, limit)
        if value > allowed:
            raise error(
                limit,
                f"{subject} is {value:,.0f}, above the limit of {allowed:,}. "
                f"{hint}, or raise EMSERVE_{limit.upper()}.",
            )
