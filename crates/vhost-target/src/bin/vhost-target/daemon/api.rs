//! The methods on the control socket.

use std::sync::Arc;

use rpc::{Error, Handler, Params};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use tokio::sync::Mutex;

use super::consent::Consent;
use super::engine::{Engine, Options};
use super::live::Live;
use super::report::{Stats, Status};
use super::request::{ChangeError, Request};
use crate::resources::{self, Kind};
use crate::spdk::Spdk;
use crate::text::suggest;
use crate::topology::spec::Table;
use crate::topology::{Id, Name, Problem, Problems, Section, Topology};

/// The error code of a change that was refused. Its data is `{"problems": [...]}`.
const REFUSED: i32 = -32001;

/// The `kind` under which `set` takes the top-level keys.
pub(crate) const DAEMON: &str = "daemon";

const METHODS: [&str; 7] = ["status", "stats", "config", "apply", "create", "set", "delete"];

/// An RPC method of some kind of resource, with its name. It runs on a thread of its own, and may
/// block. A [`Problem`] or a [`ChangeError`] converts into its error.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// Answers at once, even during a change.
    Query(&'static str, fn(&Live, Params) -> Result<Json, Error>),
    /// Takes its turn among the changes.
    Change(&'static str, fn(&mut Engine, Params) -> Result<Json, Error>),
}

impl Method {
    fn name(&self) -> &'static str {
        let (Self::Query(name, _) | Self::Change(name, _)) = self;
        name
    }
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ApplyParams {
    pub(crate) topology: Json,
    #[serde(default)]
    pub(crate) prune: bool,
    #[serde(default)]
    pub(crate) dry_run: bool,
    #[serde(default)]
    pub(crate) force: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) erase: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) adopt: Vec<String>,
}

/// The parameters of `create`, `set` and `delete`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EditParams {
    pub(crate) kind: String,
    #[serde(default)]
    pub(crate) name: String,
    #[serde(default)]
    pub(crate) spec: Table,
    #[serde(default)]
    pub(crate) dry_run: bool,
    #[serde(default)]
    pub(crate) force: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) erase: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) adopt: Vec<String>,
}

impl EditParams {
    fn into_request(self, method: &str) -> Result<Request, Problem> {
        let keys = self.spec;
        if method == "set" && self.kind.eq_ignore_ascii_case(DAEMON) {
            return Ok(Request::Tune { keys });
        }
        let (section, kind) = match Kind::named(&self.kind).filter(|_| method != "create") {
            Some((section, kind)) => (section, Some(kind.name)),
            None => (Section::parse(&self.kind)?, None),
        };
        let id = Id { section, name: Name::new(&self.name)? };
        Ok(match method {
            "create" => Request::Create { id, keys },
            "set" => Request::Set { id, kind, keys },
            _ => Request::Delete { id, kind },
        })
    }
}

pub(super) struct Api {
    /// Read without waiting for a change.
    pub(super) live: Arc<Live>,
    /// Changes queue here, in the order of their arrival.
    pub(super) engine: Arc<Mutex<Engine>>,
    pub(super) spdk: Arc<Spdk>,
}

impl Handler for Api {
    async fn call(&self, method: &str, params: Params) -> Result<Json, Error> {
        match method {
            "status" => self.read(|live| json!(Status::of(live))).await,
            "stats" => self.read(|live| json!(Stats::of(live))).await,
            "config" => self.read(|live| live.lock().declared.topology.write()).await,
            "apply" => {
                let ApplyParams { topology, prune, dry_run, force, erase, adopt } =
                    params.parse()?;
                let topology = Topology::read(&topology, None).map_err(invalid)?;
                self.change(
                    Request::Apply { topology, prune },
                    Options {
                        dry_run,
                        force,
                        consent: Consent { erase, adopt },
                        ..Options::default()
                    },
                )
                .await
            }
            "create" | "set" | "delete" => {
                let params: EditParams = params.parse()?;
                let consent = Consent { erase: params.erase.clone(), adopt: params.adopt.clone() };
                let options = Options {
                    dry_run: params.dry_run,
                    force: params.force,
                    consent,
                    ..Options::default()
                };
                self.change(params.into_request(method).map_err(invalid)?, options).await
            }
            _ => self.call_other(method, params).await,
        }
    }
}

impl Api {
    async fn call_other(&self, name: &str, params: Params) -> Result<Json, Error> {
        let others = [resources::METHODS, &[&[super::upgrade::METHOD]]].concat().concat();
        match others.iter().find(|method| method.name() == name) {
            Some(&Method::Query(_, answer)) => {
                let live = self.live.clone();
                off_thread(move || answer(&live, params)).await?
            }
            Some(&Method::Change(_, act)) => {
                let mut engine = super::lingering::turn(&self.engine).await;
                engine.check_in_office()?;
                off_thread(move || act(&mut engine, params)).await?
            }
            None if Spdk::is_change(name) => {
                let mut engine = super::lingering::turn(&self.engine).await;
                let (spdk, name) = (self.spdk.clone(), name.to_owned());
                off_thread(move || spdk.change(&mut engine, &name, &params)).await?
            }
            None if Spdk::knows(name) => {
                let (spdk, live, name) = (self.spdk.clone(), self.live.clone(), name.to_owned());
                off_thread(move || spdk.query(&live, &name, &params)).await?
            }
            None => {
                let known: Vec<_> =
                    METHODS.into_iter().chain(others.iter().map(Method::name)).collect();
                let message =
                    format!("{}; {}", Error::method_not_found(name), suggest(name, &known));
                Err(Error::new(Error::METHOD_NOT_FOUND, message))
            }
        }
    }

    async fn read(&self, report: fn(&Live) -> Json) -> Result<Json, Error> {
        let live = self.live.clone();
        off_thread(move || report(&live)).await
    }

    async fn change(&self, request: Request, options: Options) -> Result<Json, Error> {
        let mut engine = super::lingering::turn(&self.engine).await;
        Ok(json!(off_thread(move || engine.change(request, options)).await??))
    }
}

impl From<ChangeError> for Error {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Invalid(problems) => invalid(problems),
            ChangeError::Refused(problems) => failure(REFUSED, &problems),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        ChangeError::from(problem).into()
    }
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let done = tokio::task::spawn_blocking(work).await;
    done.map_err(|error| Error::new(Error::INTERNAL, error.to_string()))
}

fn invalid(problems: impl Into<Problems>) -> Error {
    failure(Error::INVALID_PARAMS, &problems.into())
}

fn failure(code: i32, problems: &Problems) -> Error {
    Error::new(code, problems.to_string()).with_data(json!({ "problems": problems }))
}

/// The problems behind an error from one of these methods.
pub(crate) fn problems(error: &Error) -> Option<Problems> {
    Problems::deserialize(error.data()?.get("problems")?).ok()
}
