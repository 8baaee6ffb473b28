//! The answer to each request.

mod no_effect;

use std::time::Instant;

use numasteer_controllers::clusters::known_names;
use numasteer_controllers::placement::survey;
use numasteer_controllers::threads::lock;
use numasteer_model::ClusterName;
use numasteer_model::placement::Backends;
use numasteer_model::policy::{EngineMode, Rule};
use numasteer_model::protocol::{Done, EngineAction, Envelope, Refusal, RefusalKind, Request};
use numasteer_model::trial::Step;
use numasteer_postgres::launch::Launch;
use serde::Serialize;
use serde_json::Value;

use self::no_effect::why_no_effect;
use super::Daemon;
use crate::config::saved::{Adjustments, Saved};
use crate::config::{Config, Tuning};

type Answer = Result<Value, Refusal>;

impl Daemon {
    pub fn answer(&self, Envelope { request, cluster }: Envelope) -> Answer {
        let named = cluster.as_ref();
        // Without `clusters`, the one cluster's keys, pins and pause are those of the top level.
        let cluster = named.map(|_| self.one_cluster(named)).transpose()?;
        let cluster = cluster.and_then(|engine| engine.cluster.label.get());
        let cluster = cluster.as_ref();
        let whole = |key: &str| cluster.map_or(key.into(), |cluster| cluster.key(key));
        match request {
            Request::Status => {
                self.runtime.clusters.note_reader();
                self.runtime.refresh();
                json(self.status(cluster))
            }
            Request::History => json(self.history(cluster)),
            Request::Observations { from } => {
                self.runtime.refresh();
                json(self.runtime.clusters.observations.with(|it| it.frames(from, Instant::now())))
            }
            Request::Survey { topic } => {
                let (engine, _turn) = (self.one_cluster(named)?, lock(&self.surveying));
                let survey = survey::take(&engine.cluster, topic);
                json(survey.map_err(|why| RefusalKind::Failed.because(why))?)
            }
            Request::Trial(step) => self.trial(step),
            Request::Set { key, value } => self.set(&whole(&key), &value),
            Request::Reset { key: Some(key) } => {
                let key = whole(&key);
                let (done, idle) = (
                    format!("{key} follows the policy files again"),
                    format!("{key} has no override"),
                );
                self.adjust(|all| all.reset(&key), &done, &idle)
            }
            Request::Reset { key: None } => {
                let reset = |all: &mut Adjustments| match cluster {
                    None => *all = Adjustments::default(),
                    Some(cluster) => {
                        let is_its = |key: &str| {
                            ClusterName::split_key(key)
                                .is_some_and(|(name, _)| name == cluster.as_str())
                        };
                        all.overrides.retain(|key, _| !is_its(key));
                        all.unpin(Some(cluster), None);
                    }
                };
                let whose = cluster.map(|cluster| format!(" of {cluster}")).unwrap_or_default();
                self.adjust(
                    reset,
                    &format!("every override and pin{whose} is dropped"),
                    &format!("no override or pin{whose} is in force"),
                )
            }
            Request::Pin { rule } => self.pin(named, rule),
            Request::Unpin { backends: Some(backends) } => self.adjust(
                |all| all.unpin(cluster, Some(&backends)),
                &format!("{backends} is no longer pinned"),
                &format!("{backends} has no pin"),
            ),
            Request::Unpin { backends: None } => self.adjust(
                |all| all.unpin(cluster, None),
                "every pin is dropped",
                "there is no pin",
            ),
            Request::Pause => {
                self.pause(cluster, true, "paused: no page moves, and backends run anywhere")
            }
            Request::Resume => self.pause(cluster, false, "resumed"),
            Request::Engine { action } => self.run_engine(named, action),
            Request::Reload | Request::Apply { .. } | Request::Rollback if named.is_some() => {
                Err(RefusalKind::BadInput
                    .because("this is about the whole host: leave out --cluster"))
            }
            Request::Reload => {
                let notes = self.change(|config| config.reload(Tuning::Ordered))?;
                self.note_rollback(false);
                self.done_steering(
                    &format!("reloaded {}", self.published.get().0.policy_source),
                    notes,
                )
            }
            Request::Apply { source } => {
                let mut applied = self.change(|config| config.apply(&source))?;
                self.note_rollback(false);
                applied.pending_restart = self.pending_restart();
                json(applied)
            }
            Request::Rollback => {
                self.note_rollback(true);
                json(self.change(Config::roll_back)?)
            }
        }
    }

    fn trial(&self, step: Step) -> Answer {
        self.change(|config| match step {
            Step::Begin { sources, is_benchmark } => {
                json(config.begin_trial(&sources, is_benchmark)?)
            }
            Step::Hold { lease, side } => json(config.hold_trial(lease, side)?),
            Step::End { lease } => {
                config.release_trial(lease);
                Ok(Value::Null)
            }
        })
    }

    fn set(&self, key: &str, value: &str) -> Answer {
        let (_, mut notes) = self.change(|config| config.adjust(|all| all.set(key, value)))?;
        let policy = self.runtime.clusters.policy();
        let own = policy.overruling(key).filter(|_| policy.has_clusters);
        notes.extend(own.map(|name| {
            format!("the cluster {name} keeps its own value; set that with --cluster")
        }));
        let switches = self.runtime.clusters.switches.get();
        let why = why_no_effect(key, &policy, switches);
        notes.extend(why.map(|why| format!("this has no effect {why}")));
        self.done_steering(&format!("{key} = {value}, until `numasteerctl reset`"), notes)
    }

    fn adjust(
        &self,
        change: impl FnOnce(&mut Adjustments),
        if_changed: &str,
        if_not: &str,
    ) -> Answer {
        let (changed, notes) = self.change(|config| config.adjust(change))?;
        self.done_steering(if changed { if_changed } else { if_not }, notes)
    }

    fn pin(&self, cluster: Option<&ClusterName>, rule: Rule) -> Answer {
        let backends = Backends::from(&rule);
        let names = [&backends.database, &backends.role, &backends.application];
        let mut given = names.into_iter().flatten().peekable();
        if given.peek().is_none() || given.any(String::is_empty) {
            let why = "a pin needs the name of a database, a role or an application";
            return Err(RefusalKind::BadInput.because(why));
        }
        let message = format!("{backends} is pinned to node {}", rule.node);
        let cluster = self.one_cluster(cluster)?.cluster;
        let pin = |all: &mut Adjustments| all.pin(cluster.label.get().as_ref(), rule);
        let (_, mut notes) = self.change(|config| config.adjust(pin))?;
        // Only a warning: the database or the role may be about to be made.
        let role = cluster.policy.get().engine.sql_user.clone();
        notes.extend(known_names::warnings(&backends, cluster.engine.get().server, role));
        self.done_steering(&message, notes)
    }

    /// This is the emergency brake, so it works even when it cannot be saved.
    fn pause(&self, cluster: Option<&ClusterName>, paused: bool, message: &str) -> Answer {
        let _turn = lock(&self.pausing);
        let pause = &self.runtime.clusters.pause;
        pause.with(|pause| pause.set(cluster, paused));
        self.runtime.await_workers();
        let unsaved = pause.get().save(&self.state_dir).err();
        let note =
            |error| format!("this lasts only until the daemon restarts: cannot save {error}");
        let message = cluster.map_or(message.into(), |cluster| format!("{cluster}: {message}"));
        self.done(&message, unsaved.map(note).into_iter().collect())
    }

    fn run_engine(&self, cluster: Option<&ClusterName>, action: EngineAction) -> Answer {
        let (engine, failed) =
            (self.one_cluster(cluster)?, |error| RefusalKind::Failed.because(error));
        let policy = engine.cluster.policy.get();
        // A working server is not stopped for settings that PostgreSQL would then refuse.
        if policy.engine.mode == EngineMode::Launch && action == EngineAction::Restart {
            let tried =
                Launch::plan(&policy, &engine.cluster.state_dir).and_then(|it| it.segment_size());
            tried.map_err(|why| {
                failed(format!("nothing was stopped, since it would not start: {why}"))
            })?;
        }
        if action != EngineAction::Start {
            engine.stop().map_err(failed)?;
        }
        if action == EngineAction::Stop {
            return self.done("the engine is stopped", Vec::new());
        }
        // Whatever becomes of the tuning, the server gets its chance to start.
        let tuned = self.change(|config| Ok(config.prepare_engine_start()));
        let notes = tuned.unwrap_or_else(|why| vec![why.message]);
        engine.start().map_err(failed)?;
        self.done("the engine is running", notes)
    }

    /// For a change that would show in the steering, unless that is paused.
    fn done_steering(&self, message: &str, mut notes: Vec<String>) -> Answer {
        let pause = self.runtime.clusters.pause.get();
        if pause.paused || self.clusters(None).iter().any(|it| pause.holds_for(&it.cluster.name)) {
            notes.push("steering stays paused until `numasteerctl resume`".into());
        }
        self.done(message, notes)
    }

    fn done(&self, message: &str, mut notes: Vec<String>) -> Answer {
        notes.extend(lock(&self.metrics).trouble());
        json(Done { message: message.into(), notes, pending_restart: self.pending_restart() })
    }

    fn pending_restart(&self) -> Vec<String> {
        let mut keys = Vec::new();
        for cluster in self.clusters(None).into_iter().map(|engine| engine.cluster) {
            let whole =
                |key: String| cluster.label.get().map_or(key.clone(), |name| name.key(&key));
            keys.extend(cluster.engine.get().status.pending_restart.into_iter().map(whole));
        }
        keys
    }
}

fn json(reply: impl Serialize) -> Answer {
    serde_json::to_value(reply).map_err(|error| RefusalKind::Failed.because(error))
}
