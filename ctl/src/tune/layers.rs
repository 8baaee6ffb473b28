//! The operator's policy, and the place of our drop-in among its files.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::unistd::{AccessFlags, access};
use numasteer_linux::durable;
use numasteer_linux::steering::container::is_same_file;
use numasteer_linux::tuning::Root;
use numasteer_linux::tuning::policy_files::{Loaded, Loader, Writers};
use numasteer_model::policy::{Document, LARGEST_FILE, Policy, shipped};
use numasteer_model::status::Status;
use numasteer_model::tune::{DropIn, Foreign, Keys};
use tempfile::TempDir;

use super::args::Args;
use crate::failure::BadInput;
use crate::review::INSTALLED_POLICY;
use crate::save::directory_of;

const FILE_NAME: &str = "tuned.yaml";

pub struct Layers {
    /// `None` beside a shipped policy, which has no drop-ins.
    pub output: Option<PathBuf>,
    /// Whether a daemon with this policy reads that file.
    pub is_drop_in: bool,
    /// What it holds now, or why it is not ours.
    pub earlier: Result<DropIn, Foreign>,
    /// The same without the keys that the operator's files have set since.
    pub still_ours: DropIn,
    /// The policy without what we wrote earlier.
    pub operators: Policy,
    pub start: Policy,
    stack: Stack,
}

/// Makes copies of the policy with other keys in the place of our drop-in.
struct Stack {
    below: Vec<String>,
    above: Vec<String>,
    scratch: TempDir,
}

impl Layers {
    pub fn read(args: &Args, daemon: Option<&Status>) -> Result<Self> {
        let source = source(args, daemon)?;
        let overrides = daemon.map(|it| it.overrides.clone()).unwrap_or_default();
        let Loaded { files, drop_in_dir, .. } = load(&source, overrides.clone())?;
        let usual = || Some(drop_in_dir.as_ref()?.join(FILE_NAME));
        let output = args.output.as_ref().map(std::path::absolute).transpose()?.or_else(usual);
        let is_drop_in =
            |path: &Path| drop_in_dir.as_ref().is_some_and(|dir| is_drop_in(path, dir));
        let earlier = output.as_deref().map_or(Ok(Ok(DropIn::default())), read_drop_in)?;

        let our_name = output.as_deref().filter(|it| is_drop_in(it)).and_then(Path::file_name);
        let mut drop_ins = Vec::from_iter(files.into_iter().filter(|file| {
            let is_ours = earlier.is_ok() && file.file_name() == our_name;
            is_drop_in(file) && !is_ours && !has_only_comments(file)
        }));
        drop_ins.sort();
        drop_ins.dedup();
        let (above, below): (Vec<_>, Vec<_>) =
            drop_ins.into_iter().partition(|it| our_name.is_some() && it.file_name() > our_name);
        let text = |path: PathBuf| path.display().to_string();
        let stack = Stack {
            below: [source].into_iter().chain(below.into_iter().map(text)).collect(),
            above: above.into_iter().map(text).collect(),
            scratch: tempfile::Builder::new().prefix("numasteer-tune.").tempdir()?,
        };
        // Such an override may be about a class of ours, and says nothing of the list.
        let mut others = overrides.clone();
        others.retain(|key, _| !(key.contains("classes.") && key.ends_with(".weight")));
        let without_ours = stack.copy("operator", &Keys::default())?;
        let files = load(&without_ours, BTreeMap::new())?.policy;
        let still_ours = earlier.as_ref().map(|it| it.left_by(&files)).unwrap_or_default();
        Ok(Self {
            is_drop_in: our_name.is_some(),
            operators: load(&without_ours, others)?.policy,
            start: load(&stack.copy("start", &still_ours.keys())?, overrides)?.policy,
            output,
            earlier,
            still_ours,
            stack,
        })
    }

    /// Where the result goes, and what is there now. It fails if that cannot or may not be replaced.
    pub fn destination(&self) -> Result<(&Path, &DropIn)> {
        let Some(path) = &self.output else {
            bail!(BadInput(
                "the policy is a shipped one, which has no drop-ins: give --output".into()
            ));
        };
        let earlier = self.earlier.as_ref().map_err(|why| {
            let path = path.display();
            BadInput(format!("{path} {why}, so it stays as it is: rename it, or give --output"))
        })?;
        let dir = directory_of(path);
        let existing = if self.is_drop_in && !dir.exists() { directory_of(dir) } else { dir };
        access(existing, AccessFlags::W_OK).map_err(|why| {
            BadInput(format!("cannot write in {}: {}", existing.display(), why.desc()))
        })?;
        Ok((path, earlier))
    }

    /// The path of a policy that is the starting one with `more`.
    pub fn start_with(&self, name: &str, more: &Keys) -> Result<String> {
        self.stack.copy(name, &self.still_ours.keys().with(more))
    }

    pub fn is_as(&self, other: &Self) -> bool {
        (&self.operators, &self.start, &self.earlier)
            == (&other.operators, &other.start, &other.earlier)
    }

    /// Replaces the drop-in in one step, if the policy is valid with it.
    pub fn save(&self, drop_in: &DropIn, daemon: Option<&Status>) -> Result<()> {
        let overrides = daemon.map(|it| it.overrides.clone()).unwrap_or_default();
        load(&self.stack.copy_with_text("final", &drop_in.text())?, overrides)
            .context("the policy would be invalid, so nothing was written")?;
        let (path, _) = self.destination()?;
        DirBuilder::new().recursive(true).mode(0o755).create(directory_of(path))?;
        Ok(durable::write(path, drop_in.text().as_bytes())?)
    }
}

impl Stack {
    fn copy(&self, name: &str, keys: &Keys) -> Result<String> {
        self.copy_with_text(name, &format!("version: 1\n{}", keys.yaml()))
    }

    fn copy_with_text(&self, name: &str, text: &str) -> Result<String> {
        let path = |name: String| self.scratch.path().join(name).display().to_string();
        let (ours, whole) = (path(format!("{name}.keys.yaml")), path(format!("{name}.yaml")));
        let layers = Vec::from_iter(self.below.iter().chain([&ours]).chain(&self.above).cloned());
        durable::write(ours.as_ref(), text.as_bytes())?;
        durable::write(whole.as_ref(), Keys::one(None, "extends", layers).yaml().as_bytes())?;
        Ok(whole)
    }
}

/// An absolute path or a shipped name.
fn source(args: &Args, daemon: Option<&Status>) -> Result<String> {
    Ok(match (daemon, &args.policy) {
        (Some(Status { policy_source, .. }), Some(given))
            if given != policy_source && !is_same_file(given, policy_source) =>
        {
            bail!(BadInput(format!("numasteerd runs {policy_source}: leave out --policy")))
        }
        (Some(daemon), _) => daemon.policy_source.clone(),
        (None, Some(given)) if shipped::text(given).is_some() => given.clone(),
        (None, Some(given)) => std::path::absolute(given)?.display().to_string(),
        (None, None) if Path::new(INSTALLED_POLICY).exists() => INSTALLED_POLICY.into(),
        (None, None) => "observe-only".into(),
    })
}

fn load(source: &str, overrides: BTreeMap<String, String>) -> Result<Loaded> {
    let loaded = Loader::new(overrides, Writers::Anyone).load(source, &Root::live());
    loaded.map_err(
        |why| if why.is_bad_policy() { BadInput(why.to_string()).into() } else { why.into() },
    )
}

fn is_drop_in(path: &Path, dir: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"."));
    let is_yaml = path.extension().is_some_and(|it| it == "yaml" || it == "yml");
    is_yaml && !is_hidden && (directory_of(path) == dir || is_same_file(directory_of(path), dir))
}

/// A drop-in may be commented out, but such a file cannot be extended.
fn has_only_comments(path: &Path) -> bool {
    fs::read_to_string(path)
        .is_ok_and(|text| Document::parse("", &text).is_ok_and(|it| it.is_empty()))
}

fn read_drop_in(path: &Path) -> Result<Result<DropIn, Foreign>> {
    match fs::symlink_metadata(path) {
        Err(why) if why.kind() == ErrorKind::NotFound => Ok(Ok(DropIn::default())),
        Ok(file) if !file.is_file() || file.len() > LARGEST_FILE as u64 => {
            Ok(Err(Foreign::NotOurs))
        }
        _ => {
            let bytes = fs::read(path).with_context(|| path.display().to_string())?;
            Ok(DropIn::parse(&String::from_utf8_lossy(&bytes)))
        }
    }
}
