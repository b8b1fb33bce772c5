//! Gives each call on the control socket a thread.

use std::sync::Arc;

use control_api::job::{JobId, JobInfo};
use control_api::methods::job::{JobParams, WAIT};
use engine::topology::Problem;
use rpc::{Error, Handler, Params};
use serde_json::Value as Json;
use tokio::sync::Semaphore;

use crate::Daemon;
use crate::methods::{Class, Reply, Route, Routes, to_reply};
use crate::spdk::Spdk;
use crate::threads::{self, ThreadError};

/// How many calls of each class have a thread at once. The rest wait for their turn.
const MAX_REPORTS: usize = 8;
const MAX_QUERIES: usize = 32;
const MAX_TRANSFERS: usize = 32;
const MAX_CHANGES: usize = 128;

/// How many calls may wait for a job. They have no thread, but each takes up a connection.
const MAX_JOB_WAITERS: usize = 64;

pub(super) struct Api {
    daemon: Arc<Daemon>,
    routes: Routes,
    /// For `status`, `stats` and `config`, which never wait for storage.
    reports: Arc<Semaphore>,
    queries: Arc<Semaphore>,
    transfers: Arc<Semaphore>,
    changes: Arc<Semaphore>,
    job_waiters: Semaphore,
}

impl Handler for Api {
    async fn call(&self, method: &str, params: Params) -> Result<Json, Error> {
        let Reply { result, awaited_job } = self.dispatch(method, params).await?;
        let Some(id) = awaited_job else { return Ok(result) };
        let failure = self.wait_for_job(id).await?.failure();
        failure.map_or(Ok(result), |failure| Err(Problem::from_error(failure).into()))
    }
}

impl Api {
    pub(super) fn new(daemon: Arc<Daemon>) -> Self {
        let [reports, queries, transfers, changes] =
            [MAX_REPORTS, MAX_QUERIES, MAX_TRANSFERS, MAX_CHANGES]
                .map(|most| Arc::new(Semaphore::new(most)));
        Self {
            daemon,
            routes: Routes::new(),
            reports,
            queries,
            transfers,
            changes,
            job_waiters: Semaphore::new(MAX_JOB_WAITERS),
        }
    }

    async fn dispatch(&self, method: &str, params: Params) -> Result<Reply, Error> {
        if method == WAIT.name {
            let JobParams { id } = params.parse()?;
            return to_reply(self.wait_for_job(id).await?);
        }
        let Some(Route { class, handler, .. }) = self.routes.find(method) else {
            return self.call_spdk(method.to_owned(), params).await;
        };
        let handler = handler.clone();
        let call = move |daemon: &Daemon| handler(daemon, &params);
        match class {
            Class::Report => self.report(call).await,
            Class::Query => self.run(&self.queries, call).await,
            Class::Transfer => self.run(&self.transfers, call).await,
            Class::Change => self.run(&self.changes, call).await,
        }
    }

    async fn wait_for_job(&self, id: JobId) -> Result<JobInfo, Problem> {
        let _permit = self.job_waiters.try_acquire().map_err(|_| {
            let cause = format!("{MAX_JOB_WAITERS} calls are waiting for jobs already");
            Problem::new(cause, format!("job {id} goes on, so follow it with `job_status`"))
        })?;
        self.daemon.engine.jobs.wait(id).await
    }

    async fn call_spdk(&self, name: String, params: Params) -> Result<Reply, Error> {
        if Spdk::is_change(&name) {
            self.daemon.engine.ensure_active()?;
            let change = move |it: &Daemon| {
                let mut session = it.engine.session();
                let result = it.spdk.change(&mut session, &name, &params)?;
                Ok(Reply { result, awaited_job: session.awaited_job() })
            };
            self.run(&self.changes, change).await
        } else if Spdk::knows(&name) {
            self.run(&self.queries, move |it| {
                it.spdk.query(&it.engine, &name, &params).map(Reply::from)
            })
            .await
        } else {
            Err(self.routes.not_found(&name))
        }
    }

    /// A report is made even if no thread can be had, since that is when it is most needed.
    async fn report(
        &self,
        report: impl FnOnce(&Daemon) -> Result<Reply, Error> + Send + 'static,
    ) -> Result<Reply, Error> {
        let (_permit, daemon) = (self.reports.acquire().await, self.daemon.clone());
        threads::run_anyway(move || report(&daemon)).await.map_err(refusal)?
    }

    async fn run(
        &self,
        class: &Arc<Semaphore>,
        call: impl FnOnce(&Daemon) -> Result<Reply, Error> + Send + 'static,
    ) -> Result<Reply, Error> {
        let (permit, daemon) = (class.clone().acquire_owned().await, self.daemon.clone());
        let run = move || {
            let _permit = permit;
            call(&daemon)
        };
        threads::run(run).await.map_err(refusal)?
    }
}

fn refusal(error: ThreadError) -> Error {
    match error {
        ThreadError::Spawn(_) => Problem::from_error(error).into(),
        ThreadError::Panicked => Error::new(Error::INTERNAL, error.to_string()),
    }
}
