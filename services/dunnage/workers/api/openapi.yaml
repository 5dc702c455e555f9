# The schemas of the model, the events and Health are added by openapi.py.
openapi: 3.1.0
info:
  title: Dunnage
  description: Read a fleet, and publish CloudEvents to it. Fields may be added, so ignore unknown ones.
security: [{token: []}, {}]
paths:
  /v1/fleets:
    get:
      operationId: listFleets
      summary: The fleets that this api serves
      responses:
        "200":
          description: Their names
          content: {application/json: {schema: {type: array, items: {type: string}}}}
        default: &failure {$ref: "#/components/responses/Failure"}
  /v1/status:
    get:
      operationId: getStatus
      summary: Whether the fleet is healthy, and what it is doing
      parameters: [&fleet {$ref: "#/components/parameters/fleet"}]
      responses:
        "200":
          description: The status, also of a fleet that is not healthy
          content: {application/json: {schema: {$ref: "#/components/schemas/Health"}}}
        default: *failure
  /v1/nodes:
    get:
      operationId: listNodes
      summary: The nodes, by name
      parameters: &paged
        - *fleet
        - &at {$ref: "#/components/parameters/at"}
        - &offset {$ref: "#/components/parameters/offset"}
        - &limit {$ref: "#/components/parameters/limit"}
      responses:
        "200":
          description: The nodes
          headers: &page
            Dunnage-Revision: &revision {$ref: "#/components/headers/Revision"}
            Dunnage-Total: {$ref: "#/components/headers/Total"}
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/NodeView"}}}}
        default: *failure
  /v1/workloads:
    get:
      operationId: listWorkloads
      summary: The workloads, by name
      parameters:
        - *fleet
        - *at
        - *offset
        - *limit
        - {name: project, in: query, description: Only those of this project or namespace, schema: {type: string}}
      responses:
        "200":
          description: The workloads
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/WorkloadView"}}}}
        default: *failure
  /v1/moves:
    get:
      operationId: listMoves
      summary: The moves, oldest first, and then those that observe mode would make
      parameters: *paged
      responses:
        "200":
          description: The moves
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/MoveView"}}}}
        default: *failure
  /v1/pools:
    get:
      operationId: listPools
      summary: The pools, by name
      parameters: *paged
      responses:
        "200":
          description: The pools
          headers: *page
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/PoolView"}}}}
        default: *failure
  /v1/notes:
    get:
      operationId: listNotes
      summary: The workers' obstacles, and what observe mode would do
      parameters: *paged
      responses:
        "200":
          description: The notes
          headers: *page
          content: {application/json: {schema: &notes {type: array, items: {$ref: "#/components/schemas/NoteView"}}}}
        default: *failure
  /v1/explain:
    get:
      operationId: explainWorkload
      summary: Why a workload is where it is, or why it is nowhere
      parameters:
        - *fleet
        - *at
        - {name: workload, in: query, required: true, description: Its name, schema: {type: string, minLength: 1}}
      responses:
        "200":
          description: The explanation
          headers: {Dunnage-Revision: *revision}
          content: {application/json: {schema: {$ref: "#/components/schemas/ExplanationView"}}}
        default: *failure
  /v1/export:
    get:
      operationId: exportFleet
      summary: The fleet as a fleet file
      parameters: [*fleet, *at]
      responses:
        "200":
          description: The fleet file
          headers: {Dunnage-Revision: *revision}
          content: {application/json: {schema: {$ref: "#/components/schemas/FleetFile"}}}
        default: *failure
  /v1/dead:
    get:
      operationId: listDeadLetters
      summary: The events that were rejected, and why
      parameters: [*fleet]
      responses:
        "200":
          description: The dead letters
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/DeadLetterView"}}}}
        default: *failure
  /v1/events:
    get:
      operationId: listEvents
      summary: The facts of the log, oldest first
      description: One request looks at 100,000 revisions at most.
      parameters:
        - *fleet
        - name: type
          in: query
          description: Such as move.planned, or move for all of those
          schema: {type: array, items: {type: string}}
        - {name: workload, in: query, description: Only facts about this workload, schema: {type: string}}
        - {name: node, in: query, description: Only facts that name this node, schema: {type: string}}
        - {name: pool, in: query, description: Only facts that change this pool, schema: {type: string}}
        - {name: since, in: query, description: From this moment on, schema: &moment {$ref: "#/components/schemas/Moment"}}
        - {name: until, in: query, description: Up to this moment, schema: *moment}
        - name: limit
          in: query
          description: Only the first so many; by default 1,000
          schema: {type: integer, minimum: 1, maximum: 10000}
        - name: last
          in: query
          description: Only the last so many. It excludes limit.
          schema: {type: integer, minimum: 0, maximum: 10000}
      responses:
        "200":
          description: The facts
          headers:
            Dunnage-Next: {description: The revision to give as since in order to go on, schema: {type: integer}}
          content:
            application/cloudevents-batch+json:
              schema: {type: array, items: {$ref: "#/components/schemas/LoggedEvent"}}
        default: *failure
    post:
      operationId: publishEvents
      summary: Store events in the fleet's inbox, in order
      description: All are checked before any is stored. With a ce-type header, the body is one event's data.
      parameters:
        - *fleet
        - {name: wait, in: query, description: Answer once the ledger has judged them, schema: {type: boolean}}
        - {name: ce-type, in: header, description: The type in binary mode, schema: {type: string}}
        - {name: ce-source, in: header, description: The source in binary mode, schema: {type: string}}
        - {name: ce-id, in: header, description: The id in binary mode, schema: {type: string}}
        - {name: ce-time, in: header, description: The time in binary mode, schema: {type: string, format: date-time}}
      requestBody:
        content:
          application/cloudevents+json:
            schema: &event {$ref: "#/components/schemas/InboundEvent"}
          application/cloudevents-batch+json:
            schema: &batch {type: array, maxItems: 1000, items: *event}
          application/json:
            schema: {anyOf: [*event, *batch, {type: object, description: The data in binary mode}]}
      responses:
        "200":
          description: The events are stored and judged
          content: &stored {application/json: {schema: {$ref: "#/components/schemas/Stored"}}}
        "202":
          description: The events are stored
          content: *stored
        default: *failure
components:
  securitySchemes:
    token: {type: http, scheme: bearer, description: Needed if the api has a token}
  parameters:
    fleet: {name: fleet, in: query, description: Needed if there are several, schema: {type: string}}
    at: {name: at, in: query, description: The fleet as it was at this moment, schema: *moment}
    offset: {name: offset, in: query, description: Leave out the first so many, schema: &count {type: integer, minimum: 0}}
    limit: {name: limit, in: query, description: Give at most so many, schema: *count}
  headers:
    Revision: {description: The revision that the answer was begun at, schema: *count}
    Total: {description: How many there are before offset and limit, schema: *count}
  responses:
    Failure:
      description: >-
        400 bad input, 401 no valid token, 403 another origin or host, 404 no such fleet or workload,
        413 too large, 415 another content type, 503 try again
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error: {type: string}
              index: {type: integer, description: "The place of the event at fault, from 0"}
              stored: {type: integer, description: How many of the first events are known to be stored}
  schemas:
    Moment:
      type: string
      description: A revision, a time such as 2026-01-31T08:00:00Z, or a time ago such as 10m
    Amounts:
      type: object
      description: Quantities by resource
      additionalProperties: {type: [number, string]}
    Stored:
      type: object
      required: [stored]
      properties:
        stored: *count
        revision: {type: integer, description: What came of the events is in the log up to here}
        refused:
          type: array
          items: {type: object, required: [index, reason], properties: {index: *count, reason: &text {type: string}}}
    NodeView:
      allOf: [{$ref: "#/components/schemas/Node"}]
      required: [limit, reserved, migrating, overBudget, workloads]
      properties:
        limit: &amounts {$ref: "#/components/schemas/Amounts"}
        reserved: *amounts
        migrating: *amounts
        watermark: *amounts
        overBudget: &flag {type: boolean}
        workloads: *count
        drain: {$ref: "#/components/schemas/Drain"}
        machine: *text
        packLeft: {enum: [Use, Avoid, Deny]}
        marks: {type: object, additionalProperties: {$ref: "#/components/schemas/Mark"}}
        overcommitDue: {type: object, additionalProperties: {type: number}}
    WorkloadView:
      allOf: [{$ref: "#/components/schemas/Workload"}]
      required: [state]
      properties:
        state: {enum: [pending, unschedulable, placed, running, expected]}
        reason: *text
        held: *amounts
        move: *text
        heldUntil: &time {type: string, format: date-time}
    MoveView:
      type: object
      required: [id, workload, from, to, state, reason, cause, proposed]
      properties:
        id: *text
        workload: *text
        from: *text
        to: *text
        state: {enum: [planned, running, succeeded, failed, cancelled, proposed]}
        reason: *text
        cause: *text
        detail: *text
        overrun: *flag
        proposed: *flag
    PoolView:
      allOf: [{$ref: "#/components/schemas/Pool"}]
      required: [size, target]
      properties:
        target: *count
        unjoined: {type: array, items: *text}
        backOffUntil: *time
        error: *text
    NoteView:
      type: object
      required: [worker, about, name, text, proposed]
      properties: {worker: *text, about: *text, name: *text, text: *text, proposed: *flag}
    ExplanationView:
      type: object
      required: [workload, state, node, devices, reason, decision, now, answer, moves, notes]
      properties:
        workload: *text
        state: {enum: [pending, unschedulable, placed, running, expected, departed, asked]}
        node: {type: [string, "null"]}
        devices: {type: object, additionalProperties: {type: array, items: *count}}
        reason: *text
        decision: &decision {anyOf: [{$ref: "#/components/schemas/Explanation"}, {type: "null"}]}
        now: *decision
        answer: *decision
        moves: {type: array, items: {$ref: "#/components/schemas/Move"}}
        notes: *notes
    DeadLetterView:
      allOf: [{$ref: "#/components/schemas/DeadLetter"}]
      required: [number, at]
      properties: {number: *count, at: *time}
