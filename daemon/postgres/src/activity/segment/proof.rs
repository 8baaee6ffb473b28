//! A layout is trusted only once it has shown what the server's own `pg_stat_activity` does.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use numasteer_linux::steering::maps::Segment;
use numasteer_model::Pid;
use numasteer_model::activity::{State, WaitKind};
use postgres::Client;

use super::arrays::{Arrays, Regions, not_understood};
use super::layout::{Layout, NAME_BYTES};
use super::reader::Reader;
use crate::activity::row::{Reported, Row};
use crate::activity::view;
use crate::{Error, Result};

/// Our backend answers a moment before it is seen to wait for us.
const PATIENCE: Duration = Duration::from_secs(1);
const AGAIN_AFTER: Duration = Duration::from_millis(20);

const REGIONS: &str = "
    SELECT name, off, size FROM pg_shmem_allocations
     WHERE name IN ('Backend Status Array', 'Backend Application Name Buffer', 'Proc Header')";

/// So that our own row has a query id to compare.
const WITH_QUERY_ID: &str =
    "SELECT set_config('compute_query_id', 'on', true) WHERE current_setting('is_superuser')::bool";

pub fn is_known(major: u32) -> bool {
    Layout::of(major).is_some()
}

pub fn prove(client: &mut Client, postmaster: Pid, major: u32) -> Result<Reader> {
    let layout = Layout::of(major).ok_or_else(|| {
        Error::Refused(format!(
            "the shared memory of PostgreSQL {major} is not known to this release, which reads 15 to 18"
        ))
    })?;
    prove_layout(client, postmaster, major, layout)
}

fn prove_layout(
    client: &mut Client,
    postmaster: Pid,
    major: u32,
    layout: Layout,
) -> Result<Reader> {
    let arrays = Arrays::locate(Segment::find(postmaster)?, layout, regions(client, layout)?)?;
    // In a transaction, our own entry keeps its times and query id after the answer.
    client.batch_execute(&format!("BEGIN; {WITH_QUERY_ID}"))?;
    let verdict = view::all_rows(client, major).and_then(|(shown, ours)| {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match compare(&shown, ours, Reader::new(arrays.clone()).scan()?.rows) {
                Err(_) if Instant::now() < deadline => std::thread::sleep(AGAIN_AFTER),
                verdict => return verdict.map_err(not_understood),
            }
        }
    });
    client.batch_execute("COMMIT")?;
    verdict.map(|()| Reader::new(arrays))
}

fn regions(client: &mut Client, layout: Layout) -> Result<Regions> {
    let mut found = BTreeMap::<String, (u64, u64)>::new();
    for row in client.query_typed(REGIONS, &[])? {
        let number = |at: usize| row.try_get(at).map(i64::unsigned_abs);
        found.insert(row.try_get(0)?, (number(1)?, number(2)?));
    }
    let region = |name| found.get(name).ok_or_else(|| not_understood(format!("it has no {name}")));
    let (entries, entries_bytes) = *region("Backend Status Array")?;
    let (names, names_bytes) = *region("Backend Application Name Buffer")?;
    let slots = names_bytes / NAME_BYTES as u64;
    if slots.checked_mul(layout.entry_bytes as u64) != Some(entries_bytes) {
        return Err(not_understood("the entries of its status array have another size"));
    }
    Ok(Regions { entries, names, proc_header: region("Proc Header")?.0, slots: slots as usize })
}

/// Others go on working, so only what cannot change is compared for them. Our own session stands still.
fn compare(shown: &[Row], ours: Option<Pid>, read: Vec<Row>) -> std::result::Result<(), String> {
    let read: BTreeMap<Pid, Row> = read.into_iter().map(|row| (row.pid, row)).collect();
    let pairs = || shown.iter().filter_map(|row| Some((row, read.get(&row.pid)?)));
    let differs = |what: &str| Err(format!("{what} differs from pg_stat_activity"));
    let Some((we_show, we_read)) = pairs().find(|(row, _)| Some(row.pid) == ours) else {
        return differs("the list of processes");
    };
    let expected = Row {
        reported: Reported::State(State::IdleInTransaction),
        wait: we_read.wait.clone().filter(|wait| wait.to_string() == "Client:ClientRead"),
        ..we_show.clone()
    };
    if *we_read != expected || expected.wait.is_none() {
        return differs("our own session");
    }
    let names = |row: &Row| (row.database, row.role);
    for (shown, read) in pairs().filter(|(shown, read)| shown.started == read.started) {
        // One that is starting has yet to get its names, and a worker its leader.
        let has_started = shown.database.is_some() && shown.role.is_some();
        if shown.kind.is_helper() && shown.kind != read.kind
            || has_started && names(shown) != names(read)
        {
            return differs("a process's kind, database or role");
        }
    }
    // Helpers are at the far end of the arrays, and their waits prove the events' numbers.
    let is_resting = |row: &Row| row.wait.as_ref().is_some_and(|it| it.kind == WaitKind::Activity);
    if shown.iter().any(is_resting)
        && !pairs().any(|(shown, read)| is_resting(shown) && shown.wait == read.wait)
    {
        return differs("the helpers' wait events");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use numasteer_testkit::{Cluster, PLAIN, Place, Site};

    use super::*;
    use crate::discover::{self, Postmaster};

    #[test]
    fn a_build_with_another_layout_is_refused() {
        let site = Site::new(PLAIN);
        let cluster = Cluster::running(&site, Place::Host);
        let server = Postmaster::of(&cluster.data_dir).unwrap().unwrap();
        let major = discover::cluster_version(&cluster.data_dir).unwrap();
        let verdict = |layout| {
            let mut client = server.endpoint().connect_anywhere().unwrap();
            prove_layout(&mut client, server.pid, major, layout).err().map(|why| why.to_string())
        };
        let right = Layout::of(major).unwrap();
        match verdict(right) {
            Some(why) if !nix::unistd::geteuid().is_root() => return eprintln!("skipped: {why}"),
            verdict => assert_eq!(verdict, None),
        }
        let other = Layout::of(if major < 17 { 18 } else { 15 }).unwrap();
        for wrong in [
            Layout { entry_bytes: right.entry_bytes + 8, ..right },
            Layout { proc_bytes: right.proc_bytes + 8, ..right },
            Layout { kinds: other.kinds, ..right },
            Layout { states: &right.states[1..], ..right },
            Layout { wait_events: "Client ClientRead\nActivity Other", ..right },
        ] {
            let why = verdict(wrong).expect("a wrong layout was believed");
            assert!(why.contains("is not understood"), "{why}");
        }
    }
}
