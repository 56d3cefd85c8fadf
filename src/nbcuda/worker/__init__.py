"""The disposable side: an ipykernel that restores a notebook's state and runs one cell.

The cell and its outputs travel as ordinary Jupyter messages. The rest goes over a `Channel`:

    notebook                          worker
    preload (any number of times) ->
    job                           ->
                                  <-  ready
    execute_request, the inputs   ->
                                  <-  running
                                  <-  report
                                  <-  outputs, then their bytes; or report again, if they can't move
    execute_request               ->  (if the report said `can_debug`: opens the debugger)
"""
