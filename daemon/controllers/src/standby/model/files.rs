//! What the names in a data directory mean. Paths are relative to it.

const TOP_FILES: [&str; 12] = [
    "PG_VERSION",
    "autoprewarm.blocks",
    "backup_label",
    "backup_label.old",
    "backup_manifest",
    "backup_manifest.tmp",
    "postgresql.auto.conf",
    "postmaster.opts",
    "postmaster.pid",
    "standby.signal",
    "tablespace_map",
    "tablespace_map.old",
];

/// Directories whose files have hexadecimal names.
const NUMBERED: [&str; 9] = [
    "pg_commit_ts",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_notify",
    "pg_serial",
    "pg_snapshots",
    "pg_subtrans",
    "pg_twophase",
    "pg_xact",
];

const OTHER_DIRS: [&str; 15] = [
    "base",
    "base/pgsql_tmp",
    "global",
    "pg_dynshmem",
    "pg_logical",
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact",
    "pg_replslot",
    "pg_stat",
    "pg_stat_tmp",
    "pg_tblspc",
    "pg_wal",
    "pg_wal/archive_status",
    "pg_wal/summaries",
];

/// pg_basebackup leaves these empty.
const NOT_COPIED: [&str; 8] = [
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
    "pg_wal",
];

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'A'..=b'F' | b'-'))
}

fn is_database_dir(path: &str) -> bool {
    path.strip_prefix("base/").is_some_and(is_number)
}

/// The relation's number and the fork, from a name such as `16384_fsm.1`.
fn relation(name: &str) -> Option<(&str, &str)> {
    let (file, segment) = name.split_once('.').unwrap_or((name, "0"));
    let (number, fork) = file.split_once('_').unwrap_or((file, "main"));
    (is_number(number) && is_number(segment) && ["main", "fsm", "vm", "init"].contains(&fork))
        .then_some((number, fork))
}

fn is_temporary(path: &str) -> bool {
    path.starts_with("base/pgsql_tmp/pgsql_tmp")
}

pub fn is_server_dir(path: &str) -> bool {
    NUMBERED.contains(&path)
        || OTHER_DIRS.contains(&path)
        || is_database_dir(path)
        || is_temporary(path)
}

/// Whether PostgreSQL itself would give a standby a file of this name.
pub fn is_server_file(path: &str) -> bool {
    let Some((dir, name)) = path.rsplit_once('/') else { return TOP_FILES.contains(&path) };
    let (stem, ending) = name.split_once('.').unwrap_or((name, ""));
    let is_of_a_database =
        relation(name).is_some() || ["PG_VERSION", "pg_filenode", "pg_internal"].contains(&stem);
    match dir {
        "global" => is_of_a_database || name == "pg_control",
        "pg_dynshmem" => stem == "mmap",
        "pg_logical" => stem == "replorigin_checkpoint",
        "pg_logical/mappings" => name.starts_with("map-"),
        "pg_logical/snapshots" => is_hex(stem) && ending == "snap",
        "pg_stat" | "pg_stat_tmp" => ["stat", "tmp", "stat.tmp"].contains(&ending),
        "pg_wal" => {
            stem == "xlogtemp" || is_hex(stem) && ["", "partial", "history"].contains(&ending)
        }
        "pg_wal/archive_status" | "pg_wal/summaries" => is_hex(stem),
        _ if is_database_dir(dir) => is_of_a_database,
        _ => NUMBERED.contains(&dir) && is_hex(name) || is_temporary(path),
    }
}

/// Whether pg_basebackup copies a file. `exists` is asked about the paths of other files.
pub fn is_copied(path: &str, exists: impl Fn(&str) -> bool) -> bool {
    let Some((dir, name)) = path.rsplit_once('/') else { return true };
    let top = path.split('/').next().unwrap_or_default();
    if NOT_COPIED.contains(&top) || path.split('/').any(|part| part.starts_with("pgsql_tmp")) {
        return false;
    }
    match relation(name) {
        _ if !is_database_dir(dir) => true,
        Some((number, fork)) => fork == "init" || !exists(&format!("{dir}/{number}_init")),
        // The files of temporary tables.
        None => !name.starts_with('t'),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_persons_file_is_not_taken_for_the_servers() {
        let wal = "pg_wal/000000010000000000000003";
        for path in ["base/5/16384_vm.2", "global/pg_control", "pg_xact/000A", wal] {
            assert!(is_server_file(path), "{path}");
        }
        let packed = format!("{wal}.gz");
        for path in ["dump.sql", "old/PG_VERSION", "base/5/2026.dump", "pg_xact/notes", &packed] {
            assert!(!is_server_file(path), "{path}");
        }
        assert!(is_server_dir("base/5") && !is_server_dir("old") && !is_server_dir("base/old"));
    }

    #[test]
    fn logs_are_copied_and_unlogged_and_temporary_tables_are_not() {
        let is_copied = |path| is_copied(path, |other| other == "base/5/7_init");
        for path in ["log/today.log", "base/5/8.1", "base/5/7_init", "postgresql.conf"] {
            assert!(is_copied(path), "{path}");
        }
        for path in ["base/5/7.1", "base/5/7_fsm", "base/5/t3_9", "base/pgsql_tmp/a", "pg_wal/0"] {
            assert!(!is_copied(path), "{path}");
        }
    }
}
