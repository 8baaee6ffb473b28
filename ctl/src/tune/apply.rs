//! `tune --apply`. Until its last step it changes the policy only on a lease.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use numasteer_model::analysis::live::Findings;
use numasteer_model::policy::{EngineMode, Policy};
use numasteer_model::protocol::{Done, Request};
use numasteer_model::status::{HostState, Status};
use numasteer_model::tune::{Action, Effect, Keys, Method, Search, search};
use serde::Serialize;

use super::args::Args;
use super::layers::Layers;
use super::look::{self, List};
use super::render;
use crate::failure::BadInput;
use crate::live::client;
use crate::measure::candidate::TrialArgs;
use crate::measure::interrupt::Interrupt;
use crate::measure::live::{self, Schedule};
use crate::measure::target::Target;
use crate::measure::trial::{Daemon, with_cleanup};
use crate::{CommonOptions, output};

/// Smaller changes count as no difference.
const THRESHOLD: f64 = 0.02;
const UNCHANGED: &str = "the policy is as it was";

#[derive(Serialize)]
struct Applied {
    #[serde(flatten)]
    list: List,
    #[serde(flatten)]
    search: Search,
    /// `None` if there was nothing to write.
    written: Option<PathBuf>,
    notes: Vec<String>,
}

pub fn run(
    args: &Args,
    options: &CommonOptions,
    layers: &Layers,
    target: &Target,
    daemon: Option<&Status>,
) -> Result<()> {
    let (path, earlier) = layers.destination()?;
    match daemon {
        Some(status) => check_daemon(status, target, args)?,
        None => check_without_daemon(&layers.start)?,
    }
    let interrupt = Interrupt::watch()?;
    let list = look::look(args, options, layers, Some(&target.server), daemon)?;
    interrupt.check().context(UNCHANGED)?;
    let mut notes = Vec::new();
    let actions = chosen(&list.actions, args, daemon, &mut notes);
    if !options.json {
        output::text(&render::list(&list))?;
    }
    let search = try_all(&actions, args, options, layers, target, &interrupt).context(UNCHANGED)?;

    let left = layers.still_ours.clone();
    if left != *earlier {
        notes.push("keys of an earlier run that you have set yourself since are taken out".into());
    }
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let drop_in = left.with(&search, &time);
    let written = (drop_in != *earlier).then(|| path.to_owned());
    if written.is_some() {
        let now = client::call_if_running::<Status>(&options.socket, &Request::Status)?;
        if now.as_ref().map(|it| it.daemon_pid) != daemon.map(|it| it.daemon_pid) {
            bail!("numasteerd was stopped or started meanwhile, so nothing was written");
        } else if !Layers::read(args, now.as_ref())?.is_as(layers) {
            bail!("the policy was changed meanwhile, so nothing was written");
        }
        interrupt.check().context(UNCHANGED)?;
        layers.save(&drop_in, now.as_ref())?;
        notes.extend(put_in_force(layers, now.as_ref(), options)?);
    }
    let waiting = search.kept().filter(|it| it.action.effect == Effect::NeedsRestart);
    notes.extend(waiting.map(|it| {
        format!("{} waits for one restart of PostgreSQL, once numasteerd has these keys", it.name)
    }));
    let applied = Applied { list, search, written, notes };
    let text = |it: &Applied| render::result(&it.search, it.written.as_deref(), &it.notes);
    Ok(output::show(options, &applied, text)?)
}

fn check_daemon(status: &Status, target: &Target, args: &Args) -> Result<()> {
    TrialArgs { allow_restart: false, no_host: args.no_host }.check(status)?;
    let cluster = status.clusters.iter().find(|it| it.engine.pid == Some(target.server.pid));
    if let Some(why) = &status.last_reload_error {
        bail!(BadInput(format!("numasteerd has refused its policy files; mend them first: {why}")));
    } else if cluster.context("the daemon's policy is not for this server")?.paused {
        bail!("the daemon is paused, so no policy would act: run `resume`");
    }
    Ok(())
}

/// A daemon of our own only attaches to one server.
fn check_without_daemon(policy: &Policy) -> Result<()> {
    let launches = policy.defaults.engine.mode == EngineMode::Launch;
    if policy.has_clusters || launches || policy.defaults.pools.pooler.is_some() {
        let why = "a policy with `clusters`, poolers or a launched server can be tuned only while \
                   numasteerd runs it: start numasteerd first";
        bail!(BadInput(why.into()));
    }
    Ok(())
}

/// The actions that were asked for, and that can be tried here.
fn chosen(
    all: &[Action],
    args: &Args,
    daemon: Option<&Status>,
    notes: &mut Vec<String>,
) -> Vec<Action> {
    let leaves_host_alone = daemon.map_or(args.no_host, |it| {
        matches!(it.host.state, HostState::Unmanaged | HostState::RolledBack)
    });
    let is_asked_for =
        |it: &&Action| args.only.is_empty() || args.only.iter().any(|name| name == it.name);
    let wanted = all.iter().filter(is_asked_for).filter(|it| it.apply != Method::Leave).cloned();
    let (skipped, chosen): (Vec<_>, _) =
        wanted.partition(|it| leaves_host_alone && it.subject == "host");
    if !skipped.is_empty() {
        let names = Vec::from_iter(skipped.iter().map(|it| it.name)).join(", ");
        notes.push(format!("not tried, since the daemon leaves the host alone: {names}"));
    }
    chosen
}

fn try_all(
    actions: &[Action],
    args: &Args,
    options: &CommonOptions,
    layers: &Layers,
    target: &Target,
    interrupt: &Interrupt,
) -> Result<Search> {
    let schedule = Schedule {
        blocks: args.runs,
        turn: args.turn,
        warm_up: args.warm_up,
        threshold: THRESHOLD,
        ends_if_idle: true,
    };
    let count = actions.iter().filter(|it| it.apply == Method::Compare).count();
    if count > 0 {
        let _ = writeln!(
            io::stderr(),
            "Comparisons to run: {count}, and more to confirm any winners. Ctrl-C leaves the \
             policy as it was."
        );
    }
    let mut daemon: Option<Daemon> = None;
    let found = search(actions, |name, [a, b]: [&Keys; 2]| -> Result<Findings> {
        let daemon = match &mut daemon {
            Some(daemon) => daemon,
            none => none.insert(live::daemon_for(target, args.no_host, options, interrupt)?),
        };
        let names = ["without", "with"].map(|word| format!("{word} {name}"));
        let sources = [
            layers.start_with(&format!("without-{name}"), a)?,
            layers.start_with(&format!("with-{name}"), b)?,
        ];
        let outcome = live::compare(&schedule, daemon, interrupt, target, sources, &names)
            .with_context(|| format!("trying {name}"))?;
        match outcome.stopped_early.filter(|_| outcome.was_cut_short) {
            Some(why) => bail!("trying {name}: {why}"),
            None => Ok(outcome.findings),
        }
    });
    let (found, undone) = with_cleanup(found, daemon.map_or(Ok(()), Daemon::finish))?;
    undone.map(|()| found)
}

/// Says what there is to know about the file's effect.
fn put_in_force(
    layers: &Layers,
    daemon: Option<&Status>,
    options: &CommonOptions,
) -> Result<Vec<String>> {
    let note = |note: &str| Ok(vec![note.to_owned()]);
    let Some(Status { host, .. }) = daemon.filter(|_| layers.is_drop_in) else {
        return note(match layers.is_drop_in {
            true => "it takes effect once numasteerd runs: `systemctl enable --now numasteer`",
            false => "it takes effect once it is among the policy's drop-ins",
        });
    };
    // An ordered reload would also undo a rollback, or what somebody has changed by hand.
    if host.state == HostState::RolledBack || !host.drift.is_empty() {
        return note("numasteerd reads it in a moment; `status` shows what is in force");
    }
    match client::call::<Done>(&options.socket, &Request::Reload) {
        Ok(done) => Ok(done.notes),
        Err(why) => {
            let (path, earlier) = layers.destination()?;
            match earlier.entries.is_empty() {
                true => numasteer_linux::durable::remove(path)?,
                false => numasteer_linux::durable::write(path, earlier.text().as_bytes())?,
            }
            Err(why.context("numasteerd did not take the drop-in, so the policy is as it was"))
        }
    }
}
