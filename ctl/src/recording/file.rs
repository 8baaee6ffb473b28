//! Reading a recording, within limits, and the policy to try on it.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read, Take};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use flate2::read::GzDecoder;
use numasteer_linux::tuning::policy_files;
use numasteer_model::layout::Layout;
use numasteer_model::observation::Observation;
use numasteer_model::policy::{Facts, Policy};
use numasteer_model::recording::{Frame, Header, Reader, Surveys};
use numasteer_model::{Bytes, ClusterName};

use crate::failure::BadInput;

pub const LARGEST_FILE: Bytes = Bytes(1 << 30);
/// A real recording unpacks to some tens of times its size.
const MOST_UNPACKING: u64 = 400;

pub struct Recording {
    path: PathBuf,
    reader: Reader<BufReader<Take<GzDecoder<Take<File>>>>>,
}

fn bad(path: &Path, why: impl Display) -> BadInput {
    BadInput(format!("{}: {why}", path.display()))
}

impl Recording {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|why| bad(path, why))?;
        let size = file.metadata()?.len();
        if size > LARGEST_FILE.0 {
            let most = LARGEST_FILE.human();
            bail!(bad(path, format!("too large: a recording may be at most {most} long")));
        }
        // A pipe has no size.
        let size = if size == 0 { LARGEST_FILE.0 } else { size };
        let unpacked =
            GzDecoder::new(file.take(size)).take(Bytes::mib(64).0 + MOST_UNPACKING * size);
        let reader = Reader::open(BufReader::new(unpacked)).map_err(|why| bad(path, why))?;
        Ok(Self { path: path.into(), reader })
    }

    pub fn header(&self) -> &Header {
        &self.reader.header
    }

    pub fn refusal(&self, why: impl Display) -> BadInput {
        bad(&self.path, why)
    }

    pub fn next_frame(&mut self) -> Result<Option<(Frame, Surveys)>, BadInput> {
        self.reader.next_surveyed().map_err(|why| match self.reader.source().get_ref().limit() {
            0 => self
                .refusal(format!("too large: it unpacks to over {MOST_UNPACKING} times its size")),
            _ => self.refusal(why),
        })
    }
}

pub fn load_policy(source: Option<&str>, facts: &Facts) -> Result<Option<Policy>, BadInput> {
    let load = |source| policy_files::Loader::default().load_for(source, facts).map(|it| it.policy);
    source.map(load).transpose().map_err(|why| BadInput(why.to_string()))
}

pub fn check_fit(policies: Option<&Policy>, observation: &Observation) -> Result<(), BadInput> {
    for policy in policies.into_iter().flat_map(Policy::each) {
        Layout::resolve(policy, &observation.host.topology)
            .map_err(|why| BadInput(why.to_string()))?;
    }
    Ok(())
}

/// Keeps only the cluster that `--cluster` names, if it names one.
pub fn keep_named<T>(
    clusters: &mut Vec<T>,
    only: Option<&ClusterName>,
    name: fn(&T) -> &ClusterName,
) -> Result<(), BadInput> {
    let Some(only) = only else { return Ok(()) };
    if clusters.iter().all(|cluster| name(cluster) != only) {
        let names: Vec<&str> = clusters.iter().map(|it| name(it).as_str()).collect();
        return Err(BadInput(format!("no cluster `{only}` was seen, only {}", names.join(", "))));
    }
    clusters.retain(|cluster| name(cluster) == only);
    Ok(())
}
