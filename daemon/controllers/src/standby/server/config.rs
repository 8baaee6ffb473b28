//! The standby's settings: its primary's, less all that would have it act as the primary does.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::{Path, PathBuf};

use numasteer_linux::{Context, durable};
use numasteer_model::policy::ClusterPolicy;
use numasteer_postgres::settings::Settings;
use numasteer_postgres::{Result, launch};

use super::inherited::{FILES, LIMITS};
use super::{Primary, guard, quoted, shell_word};

const FILE: &str = "standby.conf";

/// Settings that name the primary's own files, sockets and partners, by how their names begin.
const NOT_INHERITED: [&str; 22] = [
    "archive_",
    "cluster_name",
    "config_file",
    "data_directory",
    "external_pid_file",
    "huge_page",
    "log_destination",
    "log_directory",
    "log_filename",
    "logging_collector",
    "max_standby_",
    "numasteer.",
    "port",
    "primary_",
    "promote_trigger_file",
    "recovery_",
    "restore_command",
    "sync_replication_slots",
    "synchronized_standby_slots",
    "synchronous_standby_names",
    "unix_socket_directories",
    "wal_receiver_create_temp_slot",
];

/// These tie the standby to its guard, so `engine.settings` cannot give them.
const GUARDED: [&str; 3] = ["primary_conninfo", "restore_command", "wal_receiver_create_temp_slot"];

/// These outrank the policy's `engine.settings`, since the primary's safety rests on them.
const FIXED: [(&str, &str); 7] = [
    ("archive_mode", "off"),
    ("hot_standby", "on"),
    // Its queries must not hold up the primary's vacuum.
    ("hot_standby_feedback", "off"),
    ("primary_slot_name", ""),
    ("wal_receiver_timeout", "10s"),
    ("wal_retrieve_retry_interval", "1s"),
    (launch::STANDBY_MARK, "on"),
];

pub type Limits = BTreeMap<&'static str, u32>;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    settings: Settings,
    pub limits: Limits,
}

impl Config {
    /// `replayed` has the limits that the copy has met in the WAL so far.
    pub fn new(primary: &Primary, replayed: &Limits, state_dir: &Path) -> Self {
        let is_inherited = |name: &str| !NOT_INHERITED.iter().any(|start| name.starts_with(start));
        let mut settings = primary.settings.clone();
        settings.retain(|name, _| is_inherited(name));
        let needed = |name| settings.get(name)?.parse().ok().max(replayed.get(name).copied());
        let limits: Limits = LIMITS.iter().filter_map(|&(it, _)| Some((it, needed(it)?))).collect();
        settings.extend(limits.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        // Huge pages that were reserved for the primary alone must be there when it restarts.
        settings.insert("huge_pages".into(), "off".into());
        use_primarys_files(&mut settings, &primary.server.data_dir);
        let source = guard::source(state_dir, &primary.server.owner);
        settings.insert("primary_conninfo".into(), source);
        settings.insert("restore_command".into(), guard::restore_command(state_dir));
        Self { settings, limits }
    }

    /// Whether a reader's transactions would be serializable, which a standby refuses.
    pub fn is_serializable(&self, policy: &ClusterPolicy) -> bool {
        const NAME: &str = "default_transaction_isolation";
        let level = policy.engine.settings.get(NAME).or(self.settings.get(NAME));
        level.is_some_and(|level| level.eq_ignore_ascii_case("serializable"))
    }

    /// For the server's user alone: settings can hold passwords.
    pub fn store(&self, state_dir: &Path, primary: &Primary) -> Result<()> {
        let (path, owner) = (state_dir.join(FILE), &primary.server.owner);
        let draft = path.with_extension("next");
        durable::remove(&draft)?;
        let file = fs::File::options().write(true).create_new(true).mode(0o600).open(&draft);
        file.and_then(|mut file| file.write_all(self.text().as_bytes())).at(&draft)?;
        chown(&draft, Some(owner.uid.as_raw()), None).at(&draft)?;
        Ok(fs::rename(&draft, &path).at(&path)?)
    }

    fn text(&self) -> String {
        let line = |(name, value): (&String, &String)| {
            format!("{name} = {}\n", quoted(value, "''").replace('\n', "\\n").replace('\r', "\\r"))
        };
        self.settings.iter().map(line).collect()
    }

    /// `policy` as the launch of an ordinary cluster.
    pub fn launch(policy: &ClusterPolicy, state_dir: &Path, primary: &Primary) -> ClusterPolicy {
        let (mut launch, server) = (policy.clone(), &primary.server);
        let engine = &mut launch.engine;
        engine.data_dir = Some(launch::data_dir(policy, state_dir));
        (engine.user, engine.bin_dir) =
            (Some(server.owner.name.clone()), Some(server.bin_dir.clone()));
        let beside = Some(PathBuf::from(&primary.host)).filter(|dir| dir.is_absolute());
        engine.socket_dir.get_or_insert(beside.unwrap_or_else(|| state_dir.join("socket")));
        // Whatever it is given here would stay when the primary's is raised.
        engine.settings.retain(|name, _| LIMITS.iter().all(|(limit, _)| limit != name));
        engine.settings.retain(|name, _| !GUARDED.contains(&name.as_str()));
        engine.settings.extend(FIXED.map(|(name, value)| (name.into(), value.into())));
        engine.settings.insert("config_file".into(), state_dir.join(FILE).display().to_string());
        engine.prewarm.clear();
        if launch.host.hugepages.take_if(|_| policy.host.huge_pool().is_some()).is_some() {
            let mut settings = policy.server_settings();
            settings.retain(|name, _| name == "huge_page_size");
            engine
                .settings
                .extend(settings.into_iter().chain([("huge_pages".into(), "try".into())]));
        }
        launch
    }
}

/// The copy has certificates and revocation lists too, but as they were when it was made.
fn use_primarys_files(settings: &mut Settings, data_dir: &Path) {
    for (name, value) in settings.iter_mut().filter(|(_, value)| !value.is_empty()) {
        if name == "ssl_passphrase_command" {
            *value = format!("cd {} || exit; {value}", shell_word(data_dir));
        } else if FILES.contains(&name.as_str()) {
            let (kind, path) =
                value.strip_prefix("FILE:").map_or(("", &**value), |it| ("FILE:", it));
            *value = format!("{kind}{}", data_dir.join(path).display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_settings_name_are_the_primarys() {
        let after = |name: &str, value: &str| {
            let mut settings = Settings::from([(name.into(), value.into())]);
            use_primarys_files(&mut settings, "/it's 1%".as_ref());
            settings[name].clone()
        };
        assert_eq!(after("ssl_crl_file", "root.crl"), "/it's 1%/root.crl");
        assert_eq!(after("krb_server_keyfile", "FILE:keys"), "FILE:/it's 1%/keys");
        assert_eq!([after("ssl_ca_file", "/ca"), after("ssl_crl_dir", "")], ["/ca", ""]);
        assert_eq!(after("ssl_passphrase_command", "cat p"), r"cd '/it'\''s 1%%' || exit; cat p");
    }

    #[test]
    fn a_value_stays_one_value_in_the_file() {
        let settings = [("a.b".into(), "it's\\\nport = 1".into())].into();
        assert_eq!(
            Config { settings, limits: Limits::new() }.text(),
            "a.b = 'it''s\\\\\\nport = 1'\n"
        );
    }
}
