//! Which clusters a policy is about: those that it names, and under `clusters: all` those that run.

mod known;

use std::path::{Path, PathBuf};

use numasteer_linux::clock::unix_time;
use numasteer_linux::steering::container::is_same_file;
use numasteer_linux::steering::{origin, process};
use numasteer_model::ClusterName;
use numasteer_model::policy::{ClusterPolicy, EngineMode, Policy};

pub use self::known::{Known, Sighting};
use crate::discover::{self, Phase, Postmaster};
use crate::{launch, vouch};

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: ClusterName,
    /// With `engine.data_dir` filled in where the cluster was found by its name or port.
    pub policy: ClusterPolicy,
    pub state_dir: PathBuf,
    pub presence: Presence,
    /// Whether its directory was found by a search, and root has not vouched for its server.
    pub is_stranger: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presence {
    #[default]
    Expected,
    /// The policy gives no directory, and no server that fits its name or port has been seen.
    Unmatched,
    /// It was found running once, and has not been for a while.
    Gone,
}

/// The one cluster of a policy without `clusters` has the state directory itself.
pub fn state_dir_of(cluster: &ClusterName, state_dir: &Path) -> PathBuf {
    match *cluster == ClusterName::default() {
        true => state_dir.into(),
        false => state_dir.join("clusters").join(cluster.file_name()),
    }
}

/// Those of all clusters that a daemon has had, whatever the policy is now.
pub fn state_dirs(state_dir: &Path) -> Vec<PathBuf> {
    let others = std::fs::read_dir(state_dir.join("clusters")).into_iter().flatten().flatten();
    [state_dir.into()].into_iter().chain(others.map(|entry| entry.path())).collect()
}

/// Whether the lineup depends on which servers run.
pub fn needs_search(policy: &Policy) -> bool {
    policy.has_clusters && policy.each().any(is_found_by_name)
}

fn is_found_by_name(policy: &ClusterPolicy) -> bool {
    policy.engine.mode == EngineMode::Attach && policy.engine.data_dir.is_none()
}

pub fn sighting_of(server: &Postmaster) -> Option<Sighting> {
    // A session of ours could get in the way of pg_upgrade, which runs its servers with `-b`.
    let is_upgrade = || process::arguments(server.pid).is_ok_and(|it| it.contains(&"-b".into()));
    (server.phase == Phase::Ready && !is_upgrade()).then(|| Sighting {
        origin: origin::name(server.pid),
        data_dir: server.data_dir.clone(),
        port: server.port,
        is_vouched: vouch::by_host(server),
    })
}

impl Known {
    pub fn note(&mut self, running: Vec<Sighting>) {
        // A directory that has no name of ours goes with its process.
        let exists = |dir: &Path| {
            !dir.starts_with("/proc") && dir.join("PG_VERSION").try_exists().unwrap_or(true)
        };
        self.update(running, unix_time(), exists);
    }

    /// What the daemon last stored, and what runs now. It changes nothing.
    pub fn look(state_dir: &Path) -> Self {
        let mut known = Self::load(state_dir);
        known.note(discover::running_clusters().iter().filter_map(sighting_of).collect());
        known
    }

    pub fn data_dir_of(&self, cluster: &ClusterName) -> Option<&Path> {
        self.clusters.get(cluster).map(|entry| &*entry.data_dir)
    }

    pub fn listed(&self) -> impl Iterator<Item = &ClusterName> {
        self.clusters.iter().filter(|(_, entry)| entry.is_listed(unix_time())).map(|(name, _)| name)
    }
}

/// In the policy's order, or under `clusters: all` by name.
pub fn members(policies: &Policy, known: &Known, state_dir: &Path) -> Vec<Member> {
    let member = |name: &ClusterName, policy: &ClusterPolicy| Member {
        name: name.clone(),
        policy: policy.clone(),
        state_dir: state_dir_of(name, state_dir),
        presence: Presence::Expected,
        is_stranger: false,
    };
    let mut members: Vec<Member> =
        policies.named.iter().map(|(name, it)| member(name, it)).collect();
    if !needs_search(policies) {
        return members;
    }
    let is_spoken_for = |dir: &Path| {
        members.iter().any(|Member { policy, state_dir, .. }| {
            let has_dir =
                policy.engine.data_dir.is_some() || policy.engine.mode == EngineMode::Launch;
            has_dir && {
                let theirs = launch::data_dir(policy, state_dir);
                theirs == dir || is_same_file(theirs, dir)
            }
        })
    };
    let mut free: Vec<_> =
        known.clusters.iter().filter(|(_, it)| !is_spoken_for(&it.data_dir)).collect();
    // Alone in a policy, a cluster is whichever one runs, as under `engine: {mode: attach}`.
    let is_alone = members.len() == 1 && policies.others.is_none();
    // Its own standbys are no other clusters that could be meant.
    let is_standby = |it: &&Member| it.policy.engine.standby_of.is_some();
    let has_only_standbys = policies.others.is_none()
        && !is_alone
        && members.iter().filter(is_standby).count() + 1 == members.len();
    let is_named = |name: &ClusterName| policies.named.iter().any(|(named, _)| named == name);
    for Member { name, policy, presence, is_stranger, .. } in
        members.iter_mut().filter(|it| is_found_by_name(&it.policy))
    {
        let mut on_port: Vec<usize> = (0..free.len())
            .filter(|&at| {
                let (other, entry) = free[at];
                let fits = policy.engine.port.map_or(has_only_standbys, |port| port == entry.port);
                fits && entry.is_listed(unix_time()) && !is_named(other)
            })
            .collect();
        if on_port.iter().any(|&at| free[at].1.is_vouched()) {
            on_port.retain(|&at| free[at].1.is_vouched());
        }
        let by_port = if let [only] = on_port[..] { Some(only) } else { None };
        match free.iter().position(|(other, _)| *other == name).or(by_port) {
            Some(at) => {
                let (_, entry) = free.remove(at);
                policy.engine.data_dir = Some(entry.data_dir.clone());
                *is_stranger = !entry.is_vouched();
            }
            None if is_alone && policy.engine.port.is_none() => {}
            None => *presence = Presence::Unmatched,
        }
    }
    for (name, entry) in free {
        let Some(policy) = &policies.others else { break };
        // An entry of that name has another directory, or else leaves this one alone.
        let name = match policies.of(name).filter(|_| is_named(name)) {
            Some(own) if own.engine.mode == EngineMode::None && own.engine.data_dir.is_none() => {
                continue;
            }
            Some(_) => &ClusterName::like(&format!("{name}-{}", entry.port)),
            None => name,
        };
        if members.iter().all(|member| member.name != *name) {
            let mut found = member(name, policy);
            found.policy.engine.data_dir = Some(entry.data_dir.clone());
            found.is_stranger = !entry.is_vouched();
            found.presence =
                if entry.is_listed(unix_time()) { Presence::Expected } else { Presence::Gone };
            members.push(found);
        }
    }
    if policies.others.is_some() {
        members.sort_by(|a, b| a.name.cmp(&b.name));
    }
    members
}

#[cfg(test)]
mod tests {
    use numasteer_model::policy::{Document, Draft, Facts};

    use super::known::tests::sighting;
    use super::*;

    /// Beside a container `shop` and a cluster in /srv/main.
    fn lineup(policy: &str) -> String {
        let facts = Facts::default();
        let mut draft = Draft::new(&facts);
        draft.merge(&Document::parse("policy", policy).unwrap()).unwrap();
        let mut known = Known::default();
        known.note(vec![sighting(Some("shop"), "/v", 5432), sighting(None, "/srv/main", 5433)]);
        let show = |Member { name, policy, presence, .. }: Member| match presence {
            Presence::Unmatched => format!("{name}?"),
            _ => format!("{name}={}", policy.engine.data_dir.unwrap_or_default().display()),
        };
        let members = members(&draft.finish().unwrap(), &known, "/state".as_ref());
        members.into_iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_server_goes_to_one_cluster_by_directory_name_or_port() {
        let all = |more: &str| {
            format!("{{clusters: all, when: [{{if: {{virtual: no}}, clusters: {more}}}]}}")
        };
        for (policy, expected) in [
            ("engine: {mode: attach}".into(), "default="),
            ("clusters: all".into(), "main=/srv/main shop=/v"),
            ("clusters: {shop: {}, lost: {}}".into(), "shop=/v lost?"),
            ("clusters: {one: {}}".into(), "one="),
            ("clusters: {one: {engine: {port: 5433}}}".into(), "one=/srv/main"),
            (all("{x: {engine: {data_dir: /v}}}"), "main=/srv/main x=/v"),
            (all("{shop: {engine: {mode: none}}}"), "main=/srv/main shop="),
            (all("{main: {engine: {data_dir: /v}}}"), "main=/v main-5433=/srv/main"),
        ] {
            assert_eq!(lineup(&policy), expected, "{policy}");
        }
    }
}
