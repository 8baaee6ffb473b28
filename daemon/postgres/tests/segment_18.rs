//! The segment map on PostgreSQL 18, skipped unless `NUMASTEER_TEST_PG18_BIN` names its programs.

#[expect(dead_code, reason = "the other tests of launched servers use the rest")]
mod launched;

use libtest_mimic::{Arguments, Trial};

fn main() {
    let bin_dir = std::env::var_os("NUMASTEER_TEST_PG18_BIN");
    let is_absent = bin_dir.is_none();
    let trial = Trial::test("the_segment_map_of_18_agrees_with_pg_buffercache", || {
        launched::check_segment_map(bin_dir.map(Into::into), Some(18));
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial.with_ignored_flag(is_absent)]).exit();
}
