name: azureml
