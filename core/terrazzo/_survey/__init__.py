"""`terrazzo run --compile-for`: compiling a program's launches for chips that it does not run on.

The command passes a `request` to the program's processes. In each, the `recorder` compiles and writes down
its `findings`. When the program has ended, the command makes a `report` of them.
"""

#: The variable of the environment that holds the request.
VARIABLE = "_TERRAZZO_SURVEY"
