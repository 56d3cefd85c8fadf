"""nbcuda for JupyterLab 4 and Notebook 7. The bundle is in share/jupyter/labextensions."""

__version__ = "0.1.0"
